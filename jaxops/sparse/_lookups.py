"""Rules for lookups, for their gradients, and for other writes to a few rows."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode
from jax.sharding import PartitionSpec

from jaxops._core.rows import confined, flat_picks, merge_rows, replicated, signed
from jaxops._core.sharding import vary_like
from jaxops._core.table_op import place
from jaxops.sparse._ops import can_take, take_or_fill
from jaxops.sparse._ordering import after
from jaxops.sparse._values import Site, Value


def gather(site: Site, table: Value, indices: Value) -> Value:
    """A lookup in a function of a table, such as a cast, applies it to the picked rows alone."""
    table.mark_looked_up()
    numbers, rows = site.params["dimension_numbers"], table.shape[0] if table.shape else 0
    by_row = 0 in numbers.start_index_map and site.params["slice_sizes"][0] == 1
    starts = indices.whole(site)
    if not table.made_by and _picks_whole_rows(site, table) and can_take(table.array, starts):
        ids, fills = (
            signed(starts, rows).ravel(),
            site.params["mode"] == GatherScatterMode.FILL_OR_DROP,
        )
        ids, fill = (ids, site.params["fill_value"]) if fills else (jnp.clip(ids, 0, rows - 1), 0)
        table.reads.append(after(take_or_fill(table.array, ids, fill)))
        return Value(table.reads[-1].reshape(site.result.shape))
    if not table.made_by or not by_row or numbers.operand_batching_dims or not starts.size:
        return _read(site, table, starts)
    starts, column = replicated(signed(starts, rows)), numbers.start_index_map.index(0)
    ids = starts[..., column]
    picked = table.take(site, jnp.clip(ids, 0, rows - 1).ravel(), {})
    positions = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    if site.params["mode"] == GatherScatterMode.FILL_OR_DROP:
        positions = jnp.where(confined(ids, rows) < rows, positions, ids.size)
    starts = starts.at[..., column].set(positions)
    out = site.bind(picked, starts, indices_are_sorted=False, unique_indices=False)
    return Value(place(out, site.result.sharding.spec, table.array))


def dynamic_slice(site: Site, table: Value, *starts: Value) -> Value:
    table.mark_looked_up()
    arrays = [start.array for start in starts]
    if not table.made_by or site.params["slice_sizes"][:1] != (1,):
        return _read(site, table, *arrays)
    rows = table.shape[0]
    picked = table.take(site, jnp.clip(signed(jnp.reshape(arrays[0], 1), rows), 0, rows - 1), {})
    return Value(site.bind(picked, *arrays))  # The start is clamped to the one row.


def static_slice(site: Site, table: Value) -> Value | None:
    if site.result.shape[:1] == table.shape[:1]:
        return None
    if not table.made_by or not site.result.size:
        return _read(site, table)
    starts, limits = site.params["start_indices"], site.params["limit_indices"]
    block = table.take(site, jnp.arange(starts[0], limits[0]), {})
    out = site.bind(block, start_indices=(0, *starts[1:]), limit_indices=(len(block), *limits[1:]))
    return Value(place(out, site.result.sharding.spec, table.array))


def take_rows(site: Site, table: Value, *others: Value) -> Value:
    """`sparse.gather`, where it is not differentiated."""
    table.mark_looked_up()
    table.reads.append(after(site.bind(table.stored(site), *(x.whole(site) for x in others))[0]))
    return Value(table.reads[-1])


def overwrite(site: Site, table: Value, *others: Value) -> Value:
    """XLA scatters in place, into a table that is in memory."""
    table.overwritten_by = site
    return Value(site.bind(table.stored(site), *(x.whole(site) for x in others)))


def scatter_add(site: Site, table: Value, indices: Value, updates: Value) -> Value:
    """Into zeros, this is the gradient of a lookup."""
    if not _collects_gradient(table):
        return overwrite(site, table, indices, updates)
    table.family.root.has_gradient = True
    numbers, (rows, *row) = site.params["dimension_numbers"], table.shape
    starts, values = indices.whole(site), updates.whole(site)
    window = _window(numbers, values.shape, len(table.shape))
    if 0 not in numbers.scatter_dims_to_operand_dims or window[0] != 1:
        return overwrite(site, table, indices, updates)
    if numbers.operand_batching_dims or not values.size:
        return overwrite(site, table, indices, updates)
    array = site.bind(table.array, starts, values)

    starts, values = replicated(signed(starts, rows), array), replicated(values, array)
    column, clips = numbers.scatter_dims_to_operand_dims.index(0), _clips(site)
    ids = jnp.clip(starts[..., column], 0, rows - 1) if clips else starts[..., column]
    if window[1:] == row:
        if not clips:  # A whole row that starts at any other column than 0 does not fit.
            others = [c for c in range(starts.shape[-1]) if c != column]
            for other in others:
                ids = jnp.where(starts[..., other] == 0, ids, -1)
        last = range(-len(numbers.update_window_dims), 0)
        values = jnp.moveaxis(values, numbers.update_window_dims, last).reshape(*ids.shape, *row)
    else:
        own = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
        zeros = vary_like(jnp.zeros((ids.size, *row), values.dtype), values)
        starts = starts.at[..., column].set(own)
        values = site.bind(zeros, starts, values, indices_are_sorted=False).reshape(
            *ids.shape, *row
        )
    return merged(site, array, [*table.picks, flat_picks(rows, ids, values)])


def dynamic_update_slice(site: Site, table: Value, update: Value, *starts: Value) -> Value:
    """Into zeros, this is the gradient of `table[i]` for a scalar i."""
    if table.rows or not _collects_gradient(table):
        return overwrite(site, table, update, *starts)
    table.family.root.has_gradient = True
    values, arrays = update.whole(site), [start.array for start in starts]
    rows, count = table.shape[0], len(values)
    if not values.size or count == rows > 1:
        return overwrite(site, table, update, *starts)
    first = jnp.clip(signed(jnp.asarray(arrays[0]), rows), 0, rows - count)
    zeros = vary_like(jnp.zeros((count, *table.shape[1:]), values.dtype), values)
    block = site.bind(zeros, place(values, PartitionSpec()), *arrays)
    picks = [(first + jnp.arange(count, dtype=first.dtype), block)]
    return merged(site, site.bind(table.array, values, *arrays), picks)


def pad(site: Site, x: Value, padding: Value) -> Value | None:
    """With zeros, this is the gradient of `table[3]` or `table[:3]`."""
    if not x.shape or 0 in x.shape or not _is_float(x) or not padding.is_zero_outside_rows:
        return None
    (low, high, gap), *others = site.params["padding_config"]
    if min(low, high) < 0 or x.shape[0] == site.result.shape[0]:
        return None
    values = x.whole(site)
    block = jax.lax.pad(replicated(values), padding.array, [(0, 0, 0), *others])
    ids = int(low) + (int(gap) + 1) * jnp.arange(len(values))
    return merged(site, site.bind(values, padding.array), [(ids, block)])


def merged(site: Site, array: jax.Array, picks: Sequence[Sequence[jax.Array]]) -> Value:
    """The sum of `picks`, which `array` holds in full. Of a series, only the last merge is live."""
    rows = len(array)
    dtype = jnp.int32 if rows <= jnp.iinfo(jnp.int32).max else jnp.int64
    indices = jnp.concatenate([confined(ids, rows).astype(dtype) for ids, _ in picks])
    values = vary_like(jnp.concatenate([values for _, values in picks]), array)
    return Value(array, site, array.dtype.type(0), merge_rows(indices, values, rows), picks)


def _read(site: Site, table: Value, *starts: jax.Array) -> Value:
    out = site.bind(table.stored(site), *starts)
    if not table.made_by and _is_float(table):
        out = after(out)
        table.reads.append(out)
    return Value(out)


def _picks_whole_rows(site: Site, table: Value) -> bool:
    numbers, ndim = site.params["dimension_numbers"], site.result.ndim
    return (
        numbers.start_index_map == (0,)
        and site.params["slice_sizes"] == (1, *table.shape[1:])
        and numbers.offset_dims == tuple(range(ndim - len(numbers.offset_dims), ndim))
        and not numbers.operand_batching_dims
    )


def _collects_gradient(table: Value) -> bool:
    is_array = bool(table.shape) and math.prod(table.shape) > 0 and _is_float(table)
    return is_array and table.is_zero_outside_rows and (bool(table.picks) or not table.rows)


def _is_float(x: Value) -> bool:
    return jnp.issubdtype(jax.typeof(x.array).dtype, jnp.floating)


def _clips(site: Site) -> bool:
    return site.params["mode"] == GatherScatterMode.CLIP


def _window(numbers: jax.lax.ScatterDimensionNumbers, shape: Sequence[int], ndim: int) -> list[int]:
    """The shape of the part of the table that one index updates."""
    sizes = (shape[axis] for axis in numbers.update_window_dims)
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return [1 if axis in absent else next(sizes) for axis in range(ndim)]
