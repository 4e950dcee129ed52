"""Rules for ops that compute each row of their result from the same row of their operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.row_rules import Rows
from jaxops._core.rows import find_rows
from jaxops._core.sharding import vary_like
from jaxops._core.table_op import place
from jaxops.sparse._lookups import merged
from jaxops.sparse._ops import add_rows
from jaxops.sparse._ordering import after
from jaxops.sparse._values import Recipe, Site, Value

# Recipes are followed by recursion. No optimiser comes near this.
_MAX_DEPTH = 64

# What each elementwise primitive does to constants. With None, its result counts as unknown.
ELEMENTWISE: dict[str, Callable[..., Any] | None] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log1p": np.log1p,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    **dict.fromkeys(("cbrt", "cos", "erf", "log", "logistic", "round", "rsqrt", "sin")),
    **dict.fromkeys(("one_minus_square", "reduce_precision")),
}

REDUCTIONS = {
    "reduce_and": jax.lax.reduce_and,
    "reduce_max": jax.lax.reduce_max,
    "reduce_min": jax.lax.reduce_min,
    "reduce_or": jax.lax.reduce_or,
    "reduce_sum": jax.lax.reduce_sum,
}


def elementwise(site: Site, *operands: Value) -> Value | None:
    shape, rest = site.result.shape, _rest(site, operands)
    if not shape:
        return Value(site.bind(*(x.array for x in operands)), rest=rest)
    has_rows = [x.shape[:1] == shape[:1] for x in operands]
    shared = [None if own else x.whole(site) for x, own in zip(operands, has_rows, strict=True)]
    if any(x.rows and not own for x, own in zip(operands, has_rows, strict=True)):
        rest = None

    def on_rows(_: int, *picked: jax.Array) -> jax.Array:
        rows = iter(picked)
        arrays = [next(rows) if x is None else place(x, PartitionSpec()) for x in shared]
        return site.bind(*(vary_like(x, *picked) for x in arrays), sharding=None)

    inputs = [x for x, own in zip(operands, has_rows, strict=True) if own]
    return _rowwise(site, site.bind(*(x.array for x in operands)), inputs, on_rows, rest)


def add(site: Site, x: Value, y: Value) -> Value | None:
    """Also subtracts. Rows added to a table are added in place."""
    if x.picks and y.picks and x.shape == y.shape and site.name != "sub":
        return merged(site, site.bind(x.array, y.array), [*x.picks, *y.picks])
    if site.name != "sub" and x.is_zero_outside_rows and y.rest is None:
        x, y = y, x
    in_place = x.rest is None and y.is_zero_outside_rows and x.shape == site.result.shape
    if not in_place or not x.shape or (y.rows and y.shape != x.shape):
        return elementwise(site, x, y)
    if not y.rows:
        return x
    indices, values = y.rows
    array = add_rows(
        x.array, Rows(after(indices, *x.reads), -values if site.name == "sub" else values)
    )
    if x.made_by:
        out = elementwise(site, x, y)
        if out:
            out.array = array
        return out
    x.overwritten_by = site
    return Value(array)


def unchanged(site: Site, x: Value, *others: Value) -> Value | None:
    """For ops that only annotate their operand."""
    if others:
        return None
    array = site.bind(x.array)
    array = array[0] if site.eqn.primitive.multiple_results else array
    if not x.made_by:
        return Value(array, rest=x.rest, recipe=Recipe([x], lambda _, rows: rows, 1), reads=x.reads)
    return _rowwise(site, array, [x], lambda _, rows: rows, x.rest)


def convert(site: Site, x: Value) -> Value | None:
    same = jax.typeof(x.array).dtype == site.result.dtype
    return unchanged(site, x) if same else elementwise(site, x)


def reshard(site: Site, x: Value) -> Value | None:
    source, target = jax.typeof(x.array).sharding, site.result.sharding
    if source.mesh == target.mesh:
        gathers = any(source.spec) and source.spec != target.spec
        return None if gathers and not x.made_by else unchanged(site, x)
    # Indexing may switch an Explicit mesh to Auto and back, and the rows have to follow.
    if x.rest is None:
        x.mark_looked_up()
        return Value(site.bind(x.stored(site)))
    whole = NamedSharding(target.mesh, PartitionSpec())
    rows = x.rows and Rows(*(jax.sharding.reshard(part, whole) for part in x.rows))
    return Value(site.bind(x.array), site, x.rest, rows)


def broadcast(site: Site, x: Value, *dynamic_shape: Value) -> Value | None:
    shape, axes = site.result.shape, site.params["broadcast_dimensions"]
    if dynamic_shape or not shape:
        return None

    def on_rows(count: int, operand: jax.Array) -> jax.Array:
        return site.bind(operand, shape=(count, *shape[1:]), sharding=None)

    array = site.bind(x.array)
    if axes[:1] == (0,) and x.shape[0] == shape[0]:
        return _rowwise(site, array, [x], on_rows, x.rest)
    row = place(x.whole(site), PartitionSpec())
    return _rowwise(site, array, [], lambda count: on_rows(count, row), None if x.rows else x.rest)


def reshape(site: Site, x: Value, *dynamic_shape: Value) -> Value | None:
    """Also squeezes."""
    shape = site.result.shape
    transposes = site.name == "reshape" and site.params["dimensions"] is not None
    if dynamic_shape or transposes or not shape or shape[:1] != x.shape[:1]:
        return None
    array = site.bind(x.array)
    return _rowwise(site, array, [x], lambda count, rows: rows.reshape(count, *shape[1:]), x.rest)


def reduce(site: Site, x: Value) -> Value | None:
    function, axes = REDUCTIONS[site.name], site.params["axes"]
    rest = None if site.name == "reduce_sum" and not x.is_zero_outside_rows else x.rest
    if not x.shape or 0 in x.shape:
        return None
    if 0 not in axes:
        return _rowwise(site, site.bind(x.array), [x], lambda _, rows: function(rows, axes), rest)
    if rest is None:
        return None
    rows = jnp.full((1, *x.shape[1:]), rest)
    if x.rows:
        used = jnp.expand_dims(x.rows.indices < x.shape[0], range(1, len(x.shape)))
        values = jnp.where(used, x.rows.values, rest)
        # With a slot for every row, spare slots stand for the rest, and there may be none.
        rows = values if len(values) == x.shape[0] else jnp.concatenate([values, rows])
    out = vary_like(function(rows, axes), x.array)
    return Value(place(out, site.result.sharding.spec, x.array))


def _rowwise(
    site: Site, array: jax.Array, inputs: Sequence[Value], on_rows: Callable[..., Any], rest: Any
) -> Value | None:
    sparse = [x.rows.indices for x in inputs if x.rows]
    if rest is None:
        depth = 1 + max((x.recipe.depth for x in inputs if x.recipe), default=0)
        if depth > _MAX_DEPTH:
            return None
        return Value(array, site, recipe=Recipe(inputs, on_rows, depth))
    if not sparse:
        return Value(array, site, rest)
    indices = _union(sparse, len(array))
    taken: dict[Value, jax.Array] = {}
    values = on_rows(len(indices), *(x.take(site, indices, taken) for x in inputs))
    return Value(array, site, rest, Rows(indices, values))


def _union(lists: Sequence[jax.Array], rows: int) -> jax.Array:
    if all(indices is lists[0] for indices in lists):
        return lists[0]
    return find_rows(jnp.concatenate(list(lists)), rows)[0]


def _rest(site: Site, operands: Sequence[Value]) -> Any:
    """The constant that the op makes of its operands' constants, taking the unknown as finite."""
    dtype, function = site.result.dtype, ELEMENTWISE[site.name]
    rests = [x.rest for x in operands]
    if function and all(rest is not None for rest in rests):
        exponent = [site.params["y"]] if site.name == "integer_pow" else []
        inexact = all(jnp.issubdtype(rest.dtype, jnp.floating) for rest in rests)
        if inexact or site.name in ("and", "convert_element_type", "not", "or", "select_n"):
            with np.errstate(all="ignore"):
                out = function(*rests, *exponent)
                # NumPy and XLA round floats that are out of an integer's range differently.
                exact = not jnp.issubdtype(dtype, jnp.integer) or out == 0
                return np.asarray(out).astype(dtype)[()] if exact else None
    if not site.result.shape:
        return None
    zero = [x.is_zero_outside_rows for x in operands]
    if site.name == "select_n":
        if zero[0]:
            return rests[1]
        return (
            rests[1] if all(rest is not None and rest == rests[1] for rest in rests[1:]) else None
        )
    absorbs = any(zero) if site.name in ("and", "mul") else site.name == "div" and zero[0]
    return dtype.type(0) if absorbs else None
