"""Fast, exact fused ops for JAX, and tables of what a program costs."""

from jaxops import cost, interop, optim, potential, profiling, rnn, sparse, tabulate
from jaxops._native import native_isa
from jaxops.cost import summary
from jaxops.optim import ftrl, sparse_ftrl
from jaxops.profiling import profile
from jaxops.rnn import LSTMParams, LSTMState, lstm, lstm_backward, lstm_step
from jaxops.sparse import sparsify
from jaxops.tabulate import tabulate_fusion

__all__ = [
    "LSTMParams",
    "LSTMState",
    "cost",
    "ftrl",
    "interop",
    "lstm",
    "lstm_backward",
    "lstm_step",
    "native_isa",
    "optim",
    "potential",
    "profile",
    "profiling",
    "rnn",
    "sparse",
    "sparse_ftrl",
    "sparsify",
    "summary",
    "tabulate",
    "tabulate_fusion",
]
