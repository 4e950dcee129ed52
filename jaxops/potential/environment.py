"""From positions to each atom's neighbours, in slots by type, and their four inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.potential.model import Model


def switched_inverse(r: Any, rcut_smth: float, rcut: float) -> jax.Array:
    """1 / r, fading to 0 between the two radii with two continuous derivatives."""
    # In terms of what is left of the range, so that nothing cancels near the cutoff.
    u = jnp.clip((rcut - r) / (rcut - rcut_smth), 0, 1)
    return u**3 * (10 + u * (6 * u - 15)) / r


def cell_widths(box: Any, xp: Any = jnp) -> Any:
    """The distances between the cell's opposite faces."""
    normals = _face_normals(box, xp)
    return abs((box[0] * normals[0]).sum()) / xp.linalg.norm(normals, axis=1)


def slot_types(model: Model) -> np.ndarray:
    return np.repeat(np.arange(len(model.sel), dtype=np.int32), model.sel)


def environment(
    model: Model,
    positions: jax.Array,
    types: jax.Array,
    box: jax.Array | None,
    neighbors: jax.Array | None,
) -> jax.Array:
    """s(r) * [1, x/r, y/r, z/r] for each slot, or zeros for an empty one: (atoms, sum(sel), 4)."""
    atoms = len(positions)
    if neighbors is None:
        neighbors = jnp.broadcast_to(jnp.arange(atoms), (atoms, atoms))
    frozen = jax.lax.stop_gradient((positions, box))
    slots = _fill_slots(model, *frozen, types, neighbors.astype(jnp.int32))
    filled = slots < atoms
    d = _displacements(positions, box, slots)
    r = jnp.sqrt(jnp.where(filled, _squared_length(d), 1))
    s = jnp.where(filled, switched_inverse(r, model.rcut_smth, model.rcut), 0)
    return jnp.stack([s, *(part * (s / r) for part in d)], axis=-1)


def _squared_length(d: list[jax.Array]) -> jax.Array:
    return d[0] ** 2 + d[1] ** 2 + d[2] ** 2


def _face_normals(box: Any, xp: Any) -> Any:
    return xp.cross(xp.roll(box, -1, axis=0), xp.roll(box, -2, axis=0))


def _displacements(
    positions: jax.Array, box: jax.Array | None, others: jax.Array
) -> list[jax.Array]:
    """x, y and z from each atom to the nearest image of each of its `others`."""
    d = [axis.at[others].get(mode="clip") - axis[:, None] for axis in positions.T]
    if box is None:
        return d

    def dot(parts: list[jax.Array], vector: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (part * vector[i] for i, part in enumerate(parts)))

    normals = _face_normals(jax.lax.stop_gradient(box), jnp)
    reciprocal = normals / (jax.lax.stop_gradient(box[0]) * normals[0]).sum()
    images = [jnp.round(dot(d, vector)) for vector in reciprocal]
    return [part - dot(images, column) for part, column in zip(d, box.T, strict=True)]


def _fill_slots(
    model: Model,
    positions: jax.Array,
    box: jax.Array | None,
    types: jax.Array,
    candidates: jax.Array,
) -> jax.Array:
    """The atom in each slot, or the number of atoms for an empty one."""
    atoms, sel = len(positions), jnp.asarray(model.sel, jnp.int32)
    centres = jnp.arange(atoms)[:, None]
    squared = _squared_length(_displacements(positions, box, candidates))
    real = (candidates >= 0) & (candidates < atoms) & (candidates != centres)
    near = real & ~(squared >= model.rcut**2)  # A NaN position stays in, and shows in the energy.
    kinds = jnp.where(near, types.at[candidates].get(mode="clip"), -1)

    def in_given_order(kinds: jax.Array, candidates: jax.Array) -> jax.Array:
        slot, start = jnp.full_like(kinds, sum(model.sel)), 0
        for kind, capacity in enumerate(model.sel):
            rank = jnp.cumsum(kinds == kind, axis=1, dtype=kinds.dtype) - 1
            slot = jnp.where((kinds == kind) & (rank < capacity), start + rank, slot)
            start += capacity
        return (
            jnp.full((atoms, start), atoms, jnp.int32)
            .at[centres, slot]
            .set(candidates, mode="drop")
        )

    def nearest_first(kinds: jax.Array, candidates: jax.Array) -> jax.Array:
        return in_given_order(*jax.lax.sort((squared, kinds, candidates))[1:])

    # Sorting is dear, and the order matters only if some must be left out or slots differ.
    if model.mean.shape[1] > 1:
        return nearest_first(kinds, candidates)
    counts = jnp.stack([(kinds == kind).sum(1) for kind in range(len(sel))], axis=1)
    return jax.lax.cond(
        (counts > sel[None]).any(), nearest_first, in_given_order, kinds, candidates
    )
