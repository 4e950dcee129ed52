"""Times one side of a comparison. Peers' own environments import this too, so it needs no JAX."""

import time


class Side:
    """A function without arguments that returns its results only when they are ready.

    `convert` brings them into the layout in which sides are compared; it is not timed.
    """

    def __init__(self, function, convert=lambda result: result):
        self.function, self.convert = function, convert

    def result(self):
        return self.convert(self.function())

    def seconds(self, calls):
        """The time of one call, averaged over `calls` that follow a call to warm the caches."""
        self.function()
        start = time.perf_counter()
        for _ in range(calls):
            self.function()
        return (time.perf_counter() - start) / calls
