"""Evaluates a step's jaxpr with the rules, and enters the calls and control flow in it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxops._core.compat import open_jaxpr, scan_counts
from jaxops._core.row_rules import ROW_RULES, Rows
from jaxops._core.sharding import vary_like
from jaxops.sparse import _lookups, _rowwise
from jaxops.sparse._values import Site, Value

# A rule takes the site and the operands. It returns the result, or None to run the op as it is.
RULES: dict[str, Callable[..., Value | None]] = {
    **dict.fromkeys(_rowwise.ELEMENTWISE, _rowwise.elementwise),
    **dict.fromkeys(_rowwise.REDUCTIONS, _rowwise.reduce),
    **dict.fromkeys(("add", "add_any", "sub"), _rowwise.add),
    **dict.fromkeys(("reshape", "squeeze"), _rowwise.reshape),
    **dict.fromkeys(
        ("copy", "device_put", "name", "pvary", "sharding_constraint", "stop_gradient"),
        _rowwise.unchanged,
    ),
    **dict.fromkeys(
        ("scatter", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"), _lookups.overwrite
    ),
    "broadcast_in_dim": _rowwise.broadcast,
    "convert_element_type": _rowwise.convert,
    "dynamic_slice": _lookups.dynamic_slice,
    "dynamic_update_slice": _lookups.dynamic_update_slice,
    "gather": _lookups.gather,
    "jaxops_take_rows": _lookups.take_rows,
    "pad": _lookups.pad,
    "reshard": _rowwise.reshard,
    "scatter-add": _lookups.scatter_add,
    "slice": _lookups.static_slice,
}

_GRADIENTS = ("scatter-add", "dynamic_update_slice")
# Their results have rows of their own, even if as many as an operand.
_NEW_ROWS = ("conv_general_dilated", "dot_general", "dynamic_slice", "gather", "jaxops_take_rows")


class Interpreter:
    """Runs one step. Equations that involve nothing shaped like a table are left as they are."""

    def __init__(self, jaxpr: Any) -> None:
        inputs: list[Any] = [v.aval for v in open_jaxpr(jaxpr).invars]
        sizes = {x.size for x in inputs if _shape(x) and jnp.issubdtype(x.dtype, jnp.floating)}
        written = _written_shapes(open_jaxpr(jaxpr).eqns, _GRADIENTS)
        shapes = {shape for shape in written if shape and math.prod(shape) in sizes - {0}}
        self.sizes = {math.prod(shape) for shape in shapes}
        self.rows = {shape[0] for shape in shapes}

    def run(
        self, jaxpr: Any, inputs: Sequence[Value], parent: Site | None = None, constants: Any = None
    ) -> list[Value]:
        body, constants = open_jaxpr(jaxpr), constants or getattr(jaxpr, "consts", ())
        env = dict(zip(body.constvars, map(_constant, constants), strict=True))
        env.update(zip(body.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        for eqn in _lookups_first(body.eqns):
            source = eqn.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
                results = self._apply(Site(eqn, parent), [read(v) for v in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(v) for v in body.outvars]

    def _nested(self, jaxpr: Any, inputs: Sequence[Value], site: Site) -> list[Value]:
        """`run` inside another trace, whose tracers must not stay behind in the inputs."""
        counts = [len(x.reads) for x in inputs]
        results = self.run(jaxpr, inputs, site)
        for x, count in zip(inputs, counts, strict=True):
            del x.reads[count:]
        return results

    def _apply(self, site: Site, operands: list[Value]) -> list[Value]:
        avals = [v.aval for v in (*site.eqn.invars, *site.eqn.outvars)]
        results = None
        if any(map(self._is_table_like, avals)) and site.name in _CALLS:
            results = _CALLS[site.name](self, site, operands)
            if results is not None:
                return results
        elif site.name in RULES and self._wants_rule(site, avals):
            result = RULES[site.name](site, *operands)
            results = [result] if result else None
        elif type(site.params.get("op")) in ROW_RULES:
            results = _registered(site, operands)
        results = results or self._as_it_is(site, operands)
        _join_families(site, operands, results)
        return results

    def _wants_rule(self, site: Site, avals: Sequence[Any]) -> bool:
        if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in avals if hasattr(x, "dtype")):
            return False
        if site.name in (*_GRADIENTS, "pad"):
            return site.result.size in self.sizes
        return any(map(self._is_table_like, avals)) or not any(map(_shape, avals))

    def _is_table_like(self, aval: Any) -> bool:
        shape = _shape(aval)
        return bool(shape) and (shape[0] in self.rows or math.prod(shape) in self.sizes)

    def _as_it_is(self, site: Site, operands: Sequence[Value]) -> list[Value]:
        out = site.bind(*(x.whole(site) for x in operands))
        results = [Value(x) for x in (out if site.eqn.primitive.multiple_results else [out])]
        gradients = set(_written_shapes([site.eqn], ["scatter-add"]))
        for result in results:
            result.family.record_pass(site)
            result.family.has_gradient = (
                result.shape in gradients and math.prod(result.shape) in self.sizes
            )
        return results

    def _call(self, site: Site, operands: list[Value]) -> list[Value]:
        jaxpr = site.params["call_jaxpr" if site.name == "closed_call" else "jaxpr"]
        return self.run(jaxpr, operands, site)

    def _checkpoint(self, site: Site, operands: list[Value]) -> list[Value]:
        if site.params["differentiated"] and site.params["prevent_cse"]:
            # Without the barrier, XLA would keep the activations instead of recomputing them.
            small = [x for x in operands if x.shape and not self._is_table_like(x)]
            held = jax.lax.optimization_barrier([x.whole(site) for x in small])
            replaced = dict(zip(small, map(Value, held), strict=True))
            operands = [replaced.get(x, x) for x in operands]
        return self._call(site, operands)

    def _scan(self, site: Site, operands: list[Value]) -> list[Value]:
        start, count = scan_counts(site.eqn)
        constants, carries, xs = (
            operands[:start],
            operands[start : start + count],
            operands[start + count :],
        )
        stacked: list[Value] = []

        def body(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[Any, Any]:
            inner = [Value(x, family=old.family) for x, old in zip(carry, carries, strict=True)]
            out = self._nested(
                site.params["jaxpr"], [*constants, *inner, *map(Value, slices)], site
            )
            for old, seen, new in zip(carries, inner, out, strict=False):
                old.is_looked_up |= seen.is_looked_up
                old.family.join(new.family)
            stacked[:] = out[count:]
            return [x.stored(site) for x in out[:count]], [x.whole(site) for x in stacked]

        options = {name: site.params[name] for name in ("length", "reverse", "unroll")}
        first, sliced = [x.stored(site) for x in carries], [x.whole(site) for x in xs]
        last, ys = jax.lax.scan(body, first, sliced, **options)
        families = (x.family for x in (*carries, *stacked))
        return [Value(x, family=f) for x, f in zip((*last, *ys), families, strict=True)]

    def _cond(self, site: Site, operands: list[Value]) -> list[Value] | None:
        """A result that is rows or zeros in every branch leaves the switch as rows."""
        if "branches_platforms" in site.params:
            return None
        index, *inputs = operands
        branches = site.params["branches"]
        outcomes = [_rehearse(functools.partial(self._nested, b, inputs, site)) for b in branches]
        by_result = list(zip(*outcomes, strict=True))
        layouts = [_common_rows(values) for values in by_result]

        def take(branch: Any) -> list[Any]:
            pairs = zip(self._nested(branch, inputs, site), layouts, strict=True)
            return [x.stored(site) if rows is None else _padded(x, rows) for x, rows in pairs]

        out = jax.lax.switch(index.array, [functools.partial(take, branch) for branch in branches])
        results = [_result(site, x, v.aval) for x, v in zip(out, site.eqn.outvars, strict=True)]
        for result, values in zip(results, by_result, strict=True):
            for value in values:
                result.family.join(value.family)
        return results


_CALLS: dict[str, Callable[..., list[Value] | None]] = {
    "closed_call": Interpreter._call,
    "cond": Interpreter._cond,
    "jit": Interpreter._call,
    "remat2": Interpreter._checkpoint,
    "scan": Interpreter._scan,
}


def _registered(site: Site, operands: Sequence[Value]) -> list[Value] | None:
    """Runs an op of this package through the rule that it registered."""
    op = site.params["op"]
    sparse = [x for x in operands if x.rows and x.is_zero_outside_rows]
    named = zip(site.params["operands"], operands, strict=True)
    arguments = {name: x.rows if x in sparse else x.stored(site) for name, x in named}
    out = ROW_RULES[type(op)](op, arguments) if sparse else None
    if out is None:
        return None
    return [
        _result(site, out[n], v.aval) for n, v in zip(op.results, site.eqn.outvars, strict=True)
    ]


def _result(site: Site, value: jax.Array | Rows, aval: Any) -> Value:
    return Value.of_rows(site, value, aval) if isinstance(value, Rows) else Value(value)


def _rehearse(branch: Callable[[], list[Value]]) -> list[Value]:
    """The results of a branch, of which only the static parts may be used."""
    results: list[Value] = []
    jax.eval_shape(lambda: results.extend(branch()))
    return results


def _common_rows(values: Sequence[Value]) -> Rows | None:
    """The longest list of rows among these values, if all are zero elsewhere."""
    if not all(x.is_zero_outside_rows for x in values):
        return None
    return max((x.rows for x in values if x.rows), key=lambda r: len(r.indices), default=None)


def _padded(x: Value, like: Rows) -> Rows:
    indices = jnp.full(like.indices.shape, x.shape[0], like.indices.dtype)
    padded = Rows(indices, jnp.zeros(like.values.shape, like.values.dtype))
    if x.rows:
        padded = Rows(
            *(
                jnp.concatenate([own, spare[len(own) :]])
                for own, spare in zip(x.rows, padded, strict=True)
            )
        )
    return Rows(*(vary_like(part, x.array) for part in padded))


def _join_families(site: Site, operands: Sequence[Value], results: Sequence[Value]) -> None:
    if site.name in _NEW_ROWS or site.name == "pad":
        return
    writes = site.name.startswith("scatter") or site.name in _GRADIENTS
    for result in results:
        for x in operands[:1] if writes else operands:
            same_size = math.prod(x.shape) == math.prod(result.shape)
            if x.shape and result.shape and (x.shape[0] == result.shape[0] or same_size):
                result.family.join(x.family)


def _constant(array: Any, aval: Any = None) -> Value:
    aval = aval or jax.typeof(array)
    is_number = not _shape(aval) and isinstance(getattr(aval, "dtype", None), np.dtype)
    if not is_number or isinstance(array, jax.core.Tracer) or aval.dtype == jax.dtypes.float0:
        return Value(array)
    return Value(array, rest=np.asarray(array).astype(aval.dtype)[()])


def _shape(aval: Any) -> tuple[int, ...]:
    return getattr(aval, "shape", ())


def _lookups_first(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Moves what depends on no gradient to the front, so that an update sees all earlier reads."""
    early, late, tainted = [], [], set()
    for eqn in eqns:
        waits = any(v in tainted for v in eqn.invars if not isinstance(v, Literal))
        if waits or eqn.effects or any(_written_shapes([eqn], _GRADIENTS)):
            late.append(eqn)
            tainted.update(eqn.outvars)
        else:
            early.append(eqn)
    return early + late


def _written_shapes(eqns: Iterable[JaxprEqn], names: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """The shapes that the primitives with these names write, at any depth."""
    for eqn in eqns:
        if eqn.primitive.name in names:
            yield _shape(eqn.outvars[0].aval)
        for jaxpr in jaxprs_in_params(eqn.params):
            yield from _written_shapes(open_jaxpr(jaxpr).eqns, names)
