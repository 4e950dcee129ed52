"""What profiling a Transformer's training step costs, and how much of the step it explains."""

import statistics
import sys
from pathlib import Path

import jax

from benchmarks.report import Report, arguments, duration
from jaxops.profiling import Profiler

ROUNDS, STEPS = 7, 8


def main():
    options = arguments(__doc__).parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # Examples are not a package.
    import profile_transformer as example

    shards = example.compress(example.corpus.load())
    batches = jax.device_put([example.make_batch(shards, seed) for seed in range(STEPS)])
    # Each round times the step without tracing and then with, so the two are interleaved.
    profiler = Profiler(example.step, donate_argnums=(0, 1))
    profiles = [example.train(profiler, batches)[1] for _ in range(ROUNDS)]

    def median(figure):
        return statistics.median(map(figure, profiles))

    row = {
        "Untraced step": duration(median(lambda p: p.step_ms) / 1e3),
        "Traced step": duration(median(lambda p: p.traced_step_ms) / 1e3),
        "Overhead": f"{median(lambda p: p.traced_step_ms / p.step_ms - 1):.1%}",
        "Wall time covered": f"{median(lambda p: p.coverage):.1%}",
        "Op time with a layer's name": f"{median(lambda p: p.named):.1%}",
    }
    report = Report("profiling")
    title = f"The step of `examples/profile_transformer.py`, median of {ROUNDS} profiles"
    report.table(title, [row])
    report.finish(options.update_docs)


if __name__ == "__main__":
    main()
