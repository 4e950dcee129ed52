"""Finds the forward call that each backward or recomputed equation comes from."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.cost import primitives
from jaxops.cost.calls import Call, starts_again
from jaxops.cost.graph import Node, Value


def trace_back(nodes: Sequence[Node], calls: Sequence[Call]) -> list[Node]:
    """Sets `call` on the nodes that derive from one of `calls`, and returns the others.

    Derived equations keep the forward traceback. Calls in a Python loop share theirs, and are told
    apart by the saved values that an equation reads, and by the backward pass running in reverse.
    """
    tracker = _Tracker(calls, any(node.stage.phase == "recompute" for node in nodes))
    return [node for run in _runs(nodes) if not tracker.assign(run) for node in run]


def _runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Stretches of equations that derive from one call. Forward equations come one by one."""
    run: list[Node] = []
    entries: dict[Any, tuple[Any, Any]] = {}
    for node in nodes:
        entry = node.entry
        if run and (
            not _is_alike(node, run[0])
            or (not node.body.fused and starts_again(entry, entries.get(entry[1], entry)))
        ):
            yield run
            run, entries = [], {}
        run.append(node)
        entries[entry[1]] = entry
    if run:
        yield run


def _is_alike(node: Node, other: Node) -> bool:
    if node.stage.phase != other.stage.phase or node.stage.phase == "forward":
        return False
    if node.body.fused or other.body.fused:
        return node.body.fused is other.body.fused
    return node.site.frames == other.site.frames and node.primitive not in primitives.PRODUCTS


class _Tracker:
    """Follows a program in order, and knows the forward calls by place and by what they read."""

    def __init__(self, calls: Sequence[Call], has_recomputation: bool) -> None:
        self._calls = calls
        self._places: dict[Any, list[int]] = defaultdict(list)
        self._readers: dict[tuple[int, Value], list[int]] = defaultdict(list)
        self._computations: dict[Any, list[Node]] = defaultdict(list)
        self._originals: dict[Value, Value] = {}  # Of recomputed values.
        self._reached = self._cursor = len(calls)  # The last forward call, and the last origin.
        self._replayed: dict[object, int] = {}  # The last origin in each recomputation.
        for call in calls:
            for place in {place for node in call.nodes for place in _places(node)}:
                indices = self._places[place]
                indices.append(call.index)
                for value in call.sources:
                    self._readers[id(indices), value].append(call.index)
            for node in call.nodes if has_recomputation else ():
                self._computations[self._computation(node)].append(node)

    def assign(self, run: list[Node]) -> bool:
        """Gives the equations of a run their call, if they have one."""
        stage = run[0].stage
        if stage.phase == "forward":
            self._reached = self._cursor = run[0].call.index
            return True
        origin = self._replay(run) if stage.phase == "recompute" else None
        origin = origin or self._origin(run)
        if origin is None:
            return False
        for node in run:
            node.call = origin
        if not all(node.free for node in run):
            if stage.phase == "recompute":
                self._replayed[stage.recomputation] = origin.index
            else:
                self._cursor = origin.index
        return True

    def _original(self, value: Value) -> Value:
        return self._originals.get(value.root, value.root)

    def _computation(self, node: Node) -> tuple[Any, ...]:
        """Equal for an equation and its recomputation."""
        roots = map(self._original, node.inputs)
        operands = (root if root.literal is None else complex(root.literal) for root in roots)
        return node.primitive, node.site.frames, *operands

    def _replay(self, run: list[Node]) -> Call | None:
        origin = None
        for node in run:
            twins = self._computations.get(self._computation(node))
            if twins and node.primitive not in primitives.VIEWS:
                twin = twins[self._nearest([twin.call.index for twin in twins], node)]
                self._originals.update(zip(node.outputs, twin.outputs, strict=False))
                origin = twin.call
        return origin

    def _origin(self, run: list[Node]) -> Call | None:
        indices = next(filter(None, map(self._places.get, _places(run[0]))), None)
        if not indices:
            return None
        if len(indices) == 1:
            return self._calls[indices[0]]
        readers, made = indices, -1
        for root in (self._original(value) for node in run for value in node.inputs):
            found = self._readers.get((id(indices), root))
            if found and (readers is indices or len(found) < len(readers)):
                readers = found
            if root.node and root.node.call and root.node.stage.phase != "backward":
                made = max(made, root.node.call.index)
        # A product's derivative reads its operands; that of another call may also read its results.
        is_product = run[0].primitive in primitives.PRODUCTS and not run[0].body.fused
        after = bisect.bisect_left(indices, made + is_product)
        if made >= 0 and after < len(indices) and (indices[after] == made or readers is indices):
            return self._calls[indices[after]]
        return self._calls[readers[self._nearest(readers, run[0])]]

    def _nearest(self, indices: list[int], node: Node) -> int:
        """Which of these calls comes next: a recomputation runs forwards, a gradient back."""
        if node.stage.phase == "recompute" and node.stage.recomputation in self._replayed:
            after = bisect.bisect_left(indices, self._replayed[node.stage.recomputation])
            return min(after, len(indices) - 1)
        before = bisect.bisect_right(indices, self._cursor)
        return (before or bisect.bisect_right(indices, self._reached)) - 1


def _places(node: Node) -> list[Any]:
    """Where an equation was called from, and where the named layers around it were."""
    if fused := node.body.fused:
        return [(fused.kind, fused.caller), fused.kind]
    frames, marks = node.site.frames, node.site.marks
    return [frames, *(mark.caller for mark in reversed(marks))] if frames else []
