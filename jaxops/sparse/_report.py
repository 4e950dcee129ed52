"""Tells which tables of a step stay sparse, and what makes the others dense."""

import dataclasses
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.sparse._values import Family, Site, Value

_ADVICE = {
    "jaxops_ftrl": 'only sparse_ftrl, without group="column", leaves other rows alone',
    "shard_map": "apply sparsify inside shard_map",
    "while": "apply sparsify to the body of the loop",
}


class DenseTableWarning(UserWarning):
    """A step under `sparsify` touches every row of a table. Its results are still right."""


@dataclasses.dataclass(frozen=True)
class TableReport:
    """What `sparsify` makes of one table.

    Attributes:
        name: The table's place among the step's arguments, such as `params['embed']`.
        shape: Its shape.
        op: The first op that touches every row, or None.
        source: That op's `file:line`, or None.
    """

    name: str
    shape: tuple[int, ...]
    op: str | None = None
    source: str | None = None

    @property
    def sparse(self) -> bool:
        """Whether the step costs only the rows that it touches."""
        return self.op is None

    def __str__(self) -> str:
        if self.op is None:
            return f"{self.name} {self.shape} stays sparse"
        advice = f" ({_ADVICE[self.op]})" if self.op in _ADVICE else ""
        cause = f"{self.op} at {self.source} touches every row{advice}"
        return f"{self.name} {self.shape} goes dense: {cause}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`; print it.

    Attributes:
        tables: One entry for each argument that is trained through a lookup.
        donate: The arguments that hold the tables and their state, and so should be donated.
    """

    tables: tuple[TableReport, ...]
    donate: tuple[str, ...]

    def __repr__(self) -> str:
        if not self.tables:
            return (
                "No table found: no argument of the step is both looked up by row and trained, "
                "so sparsify changes nothing, with or without donation."
            )
        donation = (
            f"Without donation every step copies each table: donate {', '.join(self.donate)} "
            "(donate_argnums of the jit around sparsify)."
        )
        return "\n".join([*map(str, self.tables), donation])


def make_report(
    names: Sequence[tuple[str, str]], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Report:
    """`names` has each input's argument and its path within it."""
    trained = dict.fromkeys(x.family.root for x in outputs if x.family.root.has_gradient)
    name_of = dict(zip(inputs, names, strict=True))
    tables: dict[Value, TableReport] = {}
    for family in trained:
        for table in _tables(family, inputs, outputs):
            site = family.first_pass
            if table not in tables or site:
                cause = (site.name, _source(site)) if site else (None, None)
                tables[table] = TableReport("".join(name_of[table]), table.shape, *cause)
    donate = dict.fromkeys(name_of[x][0] for x in inputs if x.family.root in trained or x in tables)
    return Report(tuple(tables[x] for x in inputs if x in tables), tuple(donate))


def _tables(family: Family, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    members = [x for x in inputs if x.family.root is family]
    if not members:  # The step returns the gradient without applying it.
        shapes = {x.shape for x in outputs if x.family.root is family}
        members = [x for x in inputs if x.shape in shapes]
    members = [x for x in members if jnp.issubdtype(x.array.dtype, jnp.floating)]
    # The lookup itself is dead code if the step needs nothing but the gradient of a linear loss.
    return [x for x in members if x.is_looked_up] or members[:1]


def _source(site: Site) -> str:
    """The user's line that leads to the equation and, if it lies in a library, that line too."""
    frames = list(_frames(site))
    paths = sysconfig.get_paths()
    installed = tuple(paths[name] + os.sep for name in ("stdlib", "purelib", "platlib"))
    own = (line for line in frames if not line.startswith(installed) and "-packages" not in line)
    user = next(own, None)
    if not frames or user == frames[0]:
        return user or "an unknown line"
    library = frames[0].split(f"-packages{os.sep}")[-1]
    return f"{user} (in {library})" if user else library


def _frames(site: Site | None) -> Iterator[str]:
    """Innermost first, without the frames of JAX and of this package."""
    hidden = tuple(
        str(Path(file).parent) + os.sep for file in (jax.__file__, Path(__file__).parent)
    )
    while site:
        traceback = site.eqn.source_info.traceback
        frames: list[Any] = traceback.frames if traceback else []
        for frame in frames:
            if not frame.file_name.startswith(hidden):
                yield f"{frame.file_name}:{frame.line_num}"
        site = site.parent
