"""Where an op says how it runs on a few rows of a table, so that `sparsify` names no op."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Rows(NamedTuple):
    """An array that is zero outside a few rows.

    Attributes:
        indices: (K,), distinct. A spare slot holds the array's number of rows.
        values: (K, *row). What a spare slot holds means nothing.
    """

    indices: jax.Array
    values: jax.Array


# Takes an op and its operands by name, some of them `Rows`. Returns its results by name, having
# touched only those rows of the other operands, or None if that is not possible.
RowRule = Callable[[Any, Mapping[str, Any]], Mapping[str, jax.Array | Rows] | None]

# Keyed by the op's class.
ROW_RULES: dict[type, RowRule] = {}
