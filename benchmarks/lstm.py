"""The LSTM against torch, onnxruntime and flax, on two threads each or on one GPU."""

import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

from benchmarks import report
from benchmarks.harness import compare
from benchmarks.lstm_sides import Problem
from benchmarks.report import ON_CPU, duration, ratio

SHAPES = [(1, 100, 64, 128), (16, 100, 64, 64), (32, 100, 128, 256), (64, 50, 512, 512)]
SHAPES += [(8, 1000, 32, 128)]
MIDDLE = SHAPES[2]
SHAPE = "N, T, D, M"


def label(shape):
    return ", ".join(map(str, shape))


def fma_peak():
    """FLOP/s of this machine's two cores, from a small program built for it."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.cc"), f"{folder}/peak"
        flags = ["-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return 1e9 * float(subprocess.check_output(program))


def with_means(rows):
    """Formats the columns that hold ratios, and adds their geometric means."""
    ratios = [name for name, value in rows[0].items() if isinstance(value, float)]
    means = dict.fromkeys(rows[0], "") | {SHAPE: "geometric mean"}
    means |= {name: geometric_mean(row[name] for row in rows) for name in ratios}
    return [row | {name: ratio(row[name]) for name in ratios} for row in [*rows, means]]


def rate(flops, seconds, peak):
    achieved = f"{flops / seconds / 1e9:.0f}"
    if peak is None:
        return {"GFLOP/s": achieved}
    return {"GFLOP/s (of peak)": f"{achieved} ({flops / seconds / peak:.0%})"}


def sequences(out):
    peak, forward, training = fma_peak() if ON_CPU else None, [], []
    for shape in SHAPES:
        problem = Problem(*shape)
        sides = {"jaxops": problem.jaxops(False), "torch": problem.torch(False)}
        sides |= {"onnxruntime": problem.onnxruntime()} if ON_CPU else {}
        times = compare(sides)
        best = times.fastest(*list(sides)[1:])
        out.bar(f"forward {shape}, {best}", times.speedup("jaxops", best))
        forward.append(
            {SHAPE: label(shape)}
            | {name: duration(times.seconds(name)) for name in times.rounds}
            | {"over the faster" if ON_CPU else "over torch": times.speedup("jaxops", best)}
            | rate(problem.forward_flops, times.seconds("jaxops"), peak)
        )

        sides = {"jaxops": problem.jaxops(True), "torch": problem.torch(True)}
        sides["flax"] = problem.flax()
        sides |= {"xla": problem.jaxops(True, implementation="xla")} if ON_CPU else {}
        times = compare(sides)
        for peer in ("torch", "flax"):
            out.bar(f"training {shape}, {peer}", times.speedup("jaxops", peer))
        training.append(
            {SHAPE: label(shape), "jaxops": duration(times.seconds("jaxops"))}
            | {f"over {peer}": times.speedup("jaxops", peer) for peer in ("torch", "flax")}
            | ({"`xla` over flax": times.speedup("xla", "flax")} if ON_CPU else {})
            | rate(3 * problem.forward_flops, times.seconds("jaxops"), peak)
        )
        if not jax.config.jax_compilation_cache_dir:
            training[-1]["first call"] = duration(times.first_call["jaxops"])
    if peak:
        out.text(f"The measured float32 FMA peak of two cores is {peak / 1e9:.0f} GFLOP/s.")
    out.table("Forward", with_means(forward))
    out.table("Forward and backward", with_means(training))


def variants(out):
    rows, rng = [], np.random.default_rng(0)
    for shape in SHAPES[1:3]:
        problem, (n, t, _, _) = Problem(*shape), shape
        lengths = rng.integers(t // 2, t + 1, n)
        for training in (False, True):
            ragged = problem.jaxops(training, {"lengths": lengths})
            packed = compare({"jaxops": ragged, "torch": problem.torch(training, lengths)})
            sides = {"full": problem.jaxops(training), "ragged": ragged}
            sides["resets"] = problem.jaxops(training, {"resets": rng.random((n, t)) < 0.05})
            own = compare(sides, tolerance=None)
            with jax.enable_x64(True):
                wide = Problem(*shape, np.float64)
                sides = {"jaxops": wide.jaxops(training), "torch": wide.torch(training)}
                double = compare(sides, tolerance=1e-10)
            rows.append(
                {
                    SHAPE: label(shape),
                    "pass": "forward and backward" if training else "forward",
                    "lengths T/2..T over full": ratio(own.speedup("ragged", "full")),
                    "over torch's packed": ratio(packed.speedup("jaxops", "torch")),
                    "cost of resets": f"{own.speedup('full', 'resets') - 1:+.0%}",
                    "float64 over torch": ratio(double.speedup("jaxops", "torch")),
                }
            )
    out.table("Ragged batches, resets and float64", rows)


def odd_sizes(out):
    rows = []
    for hidden, padded in ((100, 112), (250, 256)):
        sides = {m: Problem(*MIDDLE[:3], m).jaxops(True) for m in (hidden, padded)}
        times = compare(sides, tolerance=None)
        rows.append(
            {"M": hidden, "padded to whole vectors": padded}
            | {"share of the padded size's time": f"{times.speedup(padded, hidden):.0%}"}
        )
    out.table(f"Odd sizes, forward and backward at N, T, D = {label(MIDDLE[:3])}", rows)


def steps(out):
    rows = []
    for n in (1, 16):
        times = compare(Problem(n, 200, 128, 128).streaming())
        out.bar(f"lstm_step, N = {n}, flax", times.speedup("jaxops", "flax"))
        rows.append(
            {"N": n}
            | {name: duration(times.seconds(name) / 200) for name in times.rounds}
            | {"over flax": ratio(times.speedup("jaxops", "flax"))}
        )
    out.table("One `lstm_step` inside `lax.scan`, D = M = 128", rows)


def plain(out):
    problem = Problem(*SHAPES[1])
    speedup = compare({"jaxops": problem.jaxops(True), "plain": problem.plain()}).speedup
    out.text(
        f"At {label(SHAPES[1])}, forward and backward are {ratio(speedup('jaxops', 'plain'))} as "
        "fast as the same maths in `jax.numpy` under autodiff."
    )


def memory(out):
    rows = []
    for shape in [*SHAPES, (8, 10_000, 32, 128)]:
        flax, ours = Problem(*shape).training_memory()
        row = {SHAPE: label(shape), "flax": f"{flax / 1e6:.1f} MB"}
        for recompute in (False, True):
            for name in ("native", "xla") if ON_CPU else ("xla",):
                share = ours(implementation=name, recompute=recompute) / flax
                row[f"`{name}`" + ", recompute" * recompute] = f"{share:.0%}"
        rows.append(row)
    out.table("Temporary memory of a training step, as a share of flax's", rows)


if __name__ == "__main__":
    report.run_parts("lstm", __doc__, [sequences, variants, odd_sizes, steps, plain, memory])
