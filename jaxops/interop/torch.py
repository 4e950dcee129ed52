"""Weights of `torch.nn.LSTM`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxops.interop._lstm_layout import (
    check_uniform,
    exportable,
    from_ifgo,
    named_directions,
    to_ifgo,
    weight,
)
from jaxops.rnn import LSTMParams
from jaxops.rnn._params import Layers, sizes_of

__all__ = ["export_lstm", "import_lstm"]

_KEY = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))_l(0|[1-9]\d*)(_reverse)?")
_SUFFIXES = ("", "_reverse")


def import_lstm(state_dict: Mapping[str, Any], *, prefix: str = "") -> list[tuple[LSTMParams, ...]]:
    """Converts a state dict to layers for `rnn.stacked_lstm`. The two biases are added.

    Args:
        state_dict: Tensors or arrays by torch's names.
        prefix: What stands before those names in a larger model, such as "encoder.lstm.".
            Keys without it are ignored.

    Raises:
        ValueError: Naming the key that is missing, misshapen or no part of a plain LSTM.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be module.state_dict(), got {type(state_dict).__name__}")
    keys = [key for key in state_dict if key.startswith(prefix)]
    found = [key.removesuffix("weight_ih_l0") for key in state_dict if key.endswith("weight_ih_l0")]
    hint = f"; there is an LSTM at prefix={found[0]!r}" if found and prefix not in found else ""
    if not keys:
        raise ValueError(f"the checkpoint has no {prefix + 'weight_ih_l0'!r}{hint}")
    matches = []
    for key in keys:
        if not (match := _KEY.fullmatch(key.removeprefix(prefix))):
            raise ValueError(f"{key!r} is not a weight of a plain torch.nn.LSTM{hint}")
        matches.append(match)

    # These hold for the whole module, so that a key missing from one layer is noticed.
    suffixes = _SUFFIXES[: 1 + any(match[2] for match in matches)]
    biased, projected = (any(m[0].startswith(s) for m in matches) for s in ("bias", "weight_hr"))
    layers, inputs = [], None
    for index in range(1 + max(int(match[1]) for match in matches)):
        directions = []
        for suffix in suffixes:
            params = _direction(state_dict, prefix, f"_l{index}{suffix}", inputs, biased, projected)
            directions.append(params)
            inputs = sizes_of(params).inputs
        layers.append(tuple(directions))
        inputs = sum(sizes_of(params).outputs for params in directions)
    return layers


def _direction(
    state_dict: Mapping[str, Any],
    prefix: str,
    suffix: str,
    inputs: int | None,
    biased: bool,
    projected: bool,
) -> LSTMParams:
    def read(name: str, shape: tuple[int | None, ...], meaning: str) -> Any:
        return weight(state_dict, prefix + name + suffix, shape, meaning)

    projection = read("weight_hr", (None, None), "(P, M)") if projected else None
    width = read("weight_hh", (None, None), "(4M, M)").shape[1]
    outputs, hidden = (width, width) if projection is None else projection.shape
    recurrent = read("weight_hh", (4 * hidden, outputs), "(4M, P)" if projected else "(4M, M)")
    kernel = read("weight_ih", (4 * hidden, inputs), "(4M, D)")
    biases = [read(name, (4 * hidden,), "(4M,)") for name in ("bias_ih", "bias_hh") if biased]
    return from_ifgo(
        kernel.T,
        recurrent.T,
        biases[0] + biases[1] if biased else None,
        None if projection is None else projection.T,
    )


def export_lstm(layers: Layers, *, prefix: str = "") -> dict[str, np.ndarray]:
    """Converts layers to a state dict of NumPy arrays; `torch.from_numpy` takes each.

    The bias goes to `bias_ih`, and `bias_hh` is zero. If no layer has a bias, the result is for
    `torch.nn.LSTM(..., bias=False)`.

    Raises:
        ValueError: If the layers differ in width or directions, which one module cannot hold.
    """
    layers = exportable(layers, "torch", projection=True)
    check_uniform(layers, "torch")
    biased = any(params.b is not None for _, params in named_directions(layers))
    state_dict = {}
    for index, directions in enumerate(layers):
        for params, suffix in zip(directions, _SUFFIXES, strict=False):
            kernel, recurrent, bias = to_ifgo(params)
            arrays: dict[str, Any] = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
            if biased:
                arrays |= {"bias_ih": bias, "bias_hh": np.zeros_like(bias)}
            if params.projection is not None:
                arrays["weight_hr"] = params.projection.T
            for name, array in arrays.items():
                state_dict[f"{prefix}{name}_l{index}{suffix}"] = np.array(array, order="C")
    return state_dict
