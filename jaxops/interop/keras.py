"""Weights of Keras's `LSTM`, and its `Ftrl` optimiser."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.interop._keras_ftrl import ftrl
from jaxops.interop._lstm_layout import exportable, from_ifgo, to_ifgo, weight
from jaxops.rnn import LSTMParams
from jaxops.rnn._params import Layers

__all__ = ["export_lstm", "ftrl", "import_lstm"]

_NAMES = ("kernel", "recurrent_kernel", "bias")


def import_lstm(weights: Sequence[Any]) -> list[tuple[LSTMParams, ...]]:
    """Converts one `LSTM` or `Bidirectional(LSTM)` to a list of one layer.

    The weights do not record the activations; they must be Keras's defaults. Join the lists of
    several Keras layers with `+`.

    Args:
        weights: The layer's `get_weights()`, with or without biases.
    """
    if not isinstance(weights, Sequence):
        raise TypeError(f"weights must be layer.get_weights(), got {type(weights).__name__}")
    if len(weights) not in (2, 3, 4, 6):
        raise ValueError(
            f"weights must hold one layer's {', '.join(_NAMES)} (twice for Bidirectional; the "
            f"bias is optional), got {len(weights)} arrays"
        )
    names = _NAMES if len(weights) % 3 == 0 else _NAMES[:2]
    directions, inputs = [], None
    for start in range(0, len(weights), len(names)):
        keys = [f"weights[{start + offset}] ({name})" for offset, name in enumerate(names)]
        arrays = dict(zip(keys, weights[start:], strict=False))
        hidden = weight(arrays, keys[1], (None, None), "(M, 4M)").shape[0]
        recurrent = weight(arrays, keys[1], (hidden, 4 * hidden), "(M, 4M)")
        kernel = weight(arrays, keys[0], (inputs, 4 * hidden), "(D, 4M)")
        bias = weight(arrays, keys[2], (4 * hidden,), "(4M,)") if len(keys) == 3 else None
        directions.append(from_ifgo(kernel, recurrent, bias))
        inputs = kernel.shape[0]
    return [tuple(directions)]


def export_lstm(layers: Layers) -> list[np.ndarray]:
    """Converts layers to the list that `set_weights` takes, of a layer or of a stack of them.

    A direction without a bias is for `use_bias=False`.

    Raises:
        ValueError: For a projection, which Keras's LSTM does not have.
    """
    return [
        np.array(array)
        for directions in exportable(layers, "Keras", projection=False)
        for params in directions
        for array in to_ifgo(params)[: 2 if params.b is None else 3]
    ]
