"""The LSTM in plain JAX: the definition, and the hand-written backward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.sharding import Arrays
from jaxops.rnn._layout import SEQUENCES, Recurrence
from jaxops.rnn._segments import backward_in_segments

# Weight gradients are formed from this many rows and steps at a time, so dz is never whole.
_GRADIENT_ROWS = 640

_dot = functools.partial(jnp.matmul, precision="highest")
_outer_sum = functools.partial(jnp.einsum, "tni,tnj->ij", precision="highest")


def _keep(flags: jax.Array | None, value: jax.Array, otherwise: jax.Array | int = 0) -> jax.Array:
    # A select, since a product would let NaN in the padding through.
    return value if flags is None else jnp.where(flags[..., None], value, otherwise)


def _reset(at: Arrays, h: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    carries_on = ~at["resets"] if "resets" in at else None
    return _keep(carries_on, h), _keep(carries_on, c)


def _activate(z: jax.Array) -> jax.Array:
    # sigmoid(z) = tanh(z / 2) / 2 + 1 / 2, and one tanh over all gates is the fastest.
    scale = np.repeat(np.array([0.5, 0.5, 0.5, 1], z.dtype), z.shape[-1] // 4)[None]
    return jnp.tanh(z * scale) * scale + (1 - scale)


def _round(h: jax.Array, dropped_bits: int) -> jax.Array:
    if not dropped_bits:
        return h
    info = jnp.finfo(h.dtype)
    rounded = jax.lax.reduce_precision(h, info.nexp, info.nmant - dropped_bits)
    return h + jax.lax.stop_gradient(rounded - h)


def forward(options: Recurrence, operands: Arrays, wanted: tuple[str, ...]) -> Arrays:
    def step(state: tuple[jax.Array, jax.Array], at: Arrays) -> tuple[tuple, Arrays]:
        valid = at.get("valid")
        old_h, old_c = state if options.reverse else _reset(at, *state)
        saved_h, saved_c = _keep(valid, old_h), _keep(valid, old_c)
        z = _dot(jnp.concatenate([_keep(valid, at["x"]), saved_h], axis=1), operands["w"])
        gates = _activate(z + operands["b"][None] if "b" in operands else z)
        i, f, o, g = jnp.split(gates, 4, axis=1)
        c = f * saved_c + i * g
        h = o * jnp.tanh(c)
        if "projection" in operands:
            h = _dot(h, operands["projection"])
        h = _round(h, options.dropped_bits)
        state = _keep(valid, h, old_h), _keep(valid, c, old_c)
        out = {"y": _keep(valid, h), "saved_gates": gates, "saved_c": saved_c, "saved_h": saved_h}
        return (
            _reset(at, *state) if options.reverse else state,
            {name: value for name, value in out.items() if name in wanted},
        )

    inputs = {n: options.swap(n, operands[n]) for n in ("x", "valid", "resets") if n in operands}
    (h, c), out = jax.lax.scan(
        step, (operands["h0"], operands["c0"]), inputs, reverse=options.reverse
    )
    return {"h": h, "c": c} | {name: options.swap(name, value) for name, value in out.items()}


def backward(options: Recurrence, operands: Arrays, wanted: tuple[str, ...]) -> Arrays:
    x, w = operands["x"], operands["w"]
    input_weights, recurrent_weights = w[: x.shape[2]].T, w[x.shape[2] :].T

    def step(carry: tuple[jax.Array, jax.Array], at: Arrays) -> tuple[tuple, Arrays]:
        valid = at.get("valid")
        old_dh, old_dc = _reset(at, *carry) if options.reverse else carry
        dh = _keep(valid, old_dh + at["dy"] if "dy" in at else old_dh)
        p = _dot(dh, operands["projection"].T) if "projection" in operands else dh
        i, f, o, g = jnp.split(at["saved_gates"], 4, axis=1)
        u = jnp.tanh(f * at["saved_c"] + i * g)
        q = old_dc + p * o * (1 - u * u)
        blocks = q * g * i * (1 - i), q * at["saved_c"] * f * (1 - f), p * u * o * (1 - o)
        dz = _keep(valid, jnp.concatenate([*blocks, q * i * (1 - g * g)], axis=1))
        carry = _keep(valid, _dot(dz, recurrent_weights), old_dh), _keep(valid, q * f, old_dc)
        out = {"dz": dz}
        if "dprojection" in wanted:
            out |= {"dh": dh, "unprojected": _keep(valid, o * u)}
        return carry if options.reverse else _reset(at, *carry), out

    def segment(operands: Arrays, _: jax.Array | int) -> Arrays:
        at = {name: options.swap(name, operands[name]) for name in SEQUENCES if name in operands}
        (dh, dc), out = jax.lax.scan(
            step, (operands["dh"], operands["dc"]), at, reverse=not options.reverse
        )
        inputs = jnp.concatenate([_keep(at.get("valid"), at["x"]), at["saved_h"]], axis=2)
        dx = _keep(at.get("valid"), _dot(out["dz"], input_weights))
        gradients = {"dh0": dh, "dc0": dc, "dx": options.swap("dx", dx)}
        gradients |= {"dw": _outer_sum(inputs, out["dz"]), "db": out["dz"].sum((0, 1))}
        if "dprojection" in wanted:
            gradients["dprojection"] = _outer_sum(out["unprojected"], out["dh"])
        return gradients

    length = max(1, _GRADIENT_ROWS // max(1, operands["h0"].shape[0]))
    return backward_in_segments(options, segment, operands, wanted, length)
