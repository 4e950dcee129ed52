"""What the interpreter knows about an array, and the record of who touched all of its rows."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxops._core.row_rules import Rows
from jaxops._core.rows import find_rows, put_rows, scatter_rows, take_rows
from jaxops._core.sharding import vary_like

_sequence = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One equation of the step, reached through the call in `parent`."""

    eqn: JaxprEqn
    parent: "Site | None"
    order: int = dataclasses.field(default_factory=lambda: next(_sequence))

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def result(self) -> Any:
        """The abstract value of the first result."""
        return self.eqn.outvars[0].aval

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Applies the equation's primitive, with `changes` to those parameters that it has."""
        params = {name: changes.get(name, value) for name, value in self.params.items()}
        return self.eqn.primitive.bind(*arrays, **self.eqn.primitive.get_bind_params(params))


class Family:
    """Arrays with the same rows that meet in the step: a table, its gradient, state and update.

    A union-find set; the attributes count only on the `root`.

    Attributes:
        has_gradient: Whether one of them is the gradient of a lookup.
        first_pass: The earliest equation that reads or writes one of them in full.
    """

    def __init__(self) -> None:
        self.parent = self
        self.has_gradient = False
        self.first_pass: Site | None = None

    @property
    def root(self) -> "Family":
        family = self
        while family.parent is not family:
            family.parent = family.parent.parent
            family = family.parent
        return family

    def join(self, other: "Family") -> None:
        root, absorbed = self.root, other.root
        absorbed.parent = root
        root.has_gradient |= absorbed.has_gradient
        if absorbed.first_pass:
            root.record_pass(absorbed.first_pass)

    def record_pass(self, site: Site) -> None:
        root = self.root
        if root.first_pass is None or site.order < root.first_pass.order:
            root.first_pass = site


@dataclasses.dataclass(eq=False)
class Recipe:
    """How to compute some rows of an array from the same rows of `inputs`."""

    inputs: Sequence["Value"]
    on_rows: Callable[..., jax.Array]  # (number of rows, *rows of the inputs) -> rows
    depth: int
    is_charged: bool = False


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the step, with the cheaper ways to get at it.

    Attributes:
        array: All of it. If a cheaper way serves every reader, this is dead code.
        made_by: The equation that would have to write `array`; None if it is in memory anyway.
        rest: The value of every entry outside `rows`, if that is known while tracing.
        rows: The other entries. Here, unlike in a row rule, `rest` need not be zero.
        picks: For a sum of gradients, the (indices, values) pairs before `rows` merged them.
        recipe: Set if the array is a row-wise function of others.
        is_looked_up: Whether a lookup reads it.
        reads: What lookups have read from it, which has to happen before any update in place.
        overwritten_by: The equation that updates it in place.
    """

    array: Any
    made_by: Site | None = None
    rest: Any = None
    rows: Rows | None = None
    picks: Sequence[Sequence[jax.Array]] = ()
    recipe: Recipe | None = None
    is_looked_up: bool = False
    reads: list[jax.Array] = dataclasses.field(default_factory=list)
    overwritten_by: Site | None = None
    family: Family = dataclasses.field(default_factory=Family)

    @classmethod
    def of_rows(cls, site: Site, rows: Rows, aval: Any) -> "Value":
        """The array of type `aval` that is zero outside `rows`."""
        sharding = aval.sharding if any(aval.sharding.spec) else None
        zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
        return cls(put_rows(zeros, *rows), site, aval.dtype.type(0), rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(jax.typeof(self.array), "shape", ())

    @property
    def is_zero_outside_rows(self) -> bool:
        return self.rest is not None and bool(self.rest == 0)

    def whole(self, site: Site) -> jax.Array:
        """The array, for an equation that reads all of it."""
        self.family.record_pass(site)
        return self.stored(site)

    def stored(self, site: Site | None) -> jax.Array:
        """The array, for a reader that needs it in memory: an equation, or the step's caller."""
        if self.made_by and self.recipe is None:
            self.family.record_pass(site or self.made_by)
        elif self.made_by and self.recipe and not self.recipe.is_charged:
            self.recipe.is_charged = True
            self.family.record_pass(self.made_by)
            for value in self.recipe.inputs:
                value.whole(self.made_by)
        return self.array

    def take(self, site: Site, indices: jax.Array, taken: dict["Value", Any]) -> jax.Array:
        """Some rows, by the cheapest way. `taken` remembers the answers for these indices."""
        if self in taken:
            return taken[self]
        if self.rows and self.rows.indices is indices:
            out = self.rows.values
        elif self.rows:
            out = _look_up(self.rows, self.rest, indices, self.shape)
        elif self.rest is not None:
            out = jnp.full((len(indices), *self.shape[1:]), self.rest)
        elif self.recipe:
            inputs = (value.take(site, indices, taken) for value in self.recipe.inputs)
            out = self.recipe.on_rows(len(indices), *inputs)
        else:
            out = take_rows(self.stored(site), indices)
        taken[self] = vary_like(out, self.array, indices)
        return taken[self]

    def mark_looked_up(self) -> None:
        if not self.is_looked_up:
            self.is_looked_up = True
            for value in self.recipe.inputs if self.recipe else ():
                value.mark_looked_up()


def _look_up(rows: Rows, rest: Any, indices: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Picks from the array that holds `rest` outside `rows`, through a table of both lists."""
    both, slots = find_rows(jnp.concatenate([rows.indices, indices]), shape[0])
    own, wanted = jnp.split(slots, [len(rows.indices)])
    table = scatter_rows("set", jnp.full((len(both), *shape[1:]), rest), own, rows.values)
    return take_rows(table, wanted)
