"""Fast, exact fused ops for JAX, and tables of what a program costs."""

from jaxops import interop, rnn
from jaxops._native import native_isa
from jaxops.rnn import LSTMParams, LSTMState, lstm, lstm_backward, lstm_step

__all__ = [
    "LSTMParams",
    "LSTMState",
    "interop",
    "lstm",
    "lstm_backward",
    "lstm_step",
    "native_isa",
    "rnn",
]
