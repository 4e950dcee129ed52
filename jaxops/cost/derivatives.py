"""Finds the forward call that each backward or recomputed equation comes from, and the optimiser."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.cost import primitives
from jaxops.cost.calls import Call, Layer, producer, starts_again
from jaxops.cost.graph import Node, Value


def trace_back(nodes: Sequence[Node], calls: Sequence[Call]) -> list[Node]:
    """Sets `call` on the nodes that derive from one of `calls`, and returns the others.

    Derived equations keep the forward traceback. Calls in a Python loop share theirs, and are told
    apart by the saved values that an equation reads, and by the backward pass running in reverse.
    """
    index = _Index(calls)
    orphans = []
    cursor, reached = len(calls), 0
    for run in _runs(nodes):
        if run[0].stage.phase == "forward":
            cursor = reached = run[0].call.index
        elif origin := index.origin(run, cursor, reached):
            for node in run:
                node.call = origin
                cursor = cursor if node.free else origin.index
        else:
            orphans += run
    return orphans


def _runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Stretches of equations that derive from one call. Forward equations come one by one."""
    run: list[Node] = []
    entries: dict[Any, tuple[Any, Any]] = {}
    for node in nodes:
        entry = node.entry
        if run and (
            not _is_alike(node, run[0])
            or (not node.body.fused and starts_again(entry, entries.get(entry[1], entry)))
        ):
            yield run
            run, entries = [], {}
        run.append(node)
        entries[entry[1]] = entry
    if run:
        yield run


def _is_alike(node: Node, other: Node) -> bool:
    if node.stage.phase != other.stage.phase or node.stage.phase == "forward":
        return False
    if node.body.fused or other.body.fused:
        return node.body.fused is other.body.fused
    return node.site.frames == other.site.frames and node.primitive not in primitives.PRODUCTS


class _Index:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._places: dict[Any, list[int]] = defaultdict(list)
        self._readers: dict[tuple[int, Value], list[int]] = defaultdict(list)
        for call in calls:
            for place in {place for node in call.nodes for place in _places(node)}:
                indices = self._places[place]
                indices.append(call.index)
                for value in call.sources:
                    self._readers[id(indices), value].append(call.index)

    def origin(self, run: list[Node], cursor: int, reached: int) -> Call | None:
        """`cursor` is the origin of the equations before, and `reached` the last forward call."""
        indices = next(filter(None, map(self._places.get, _places(run[0]))), None)
        if not indices:
            return None
        if len(indices) == 1:
            return self._calls[indices[0]]
        readers, made = indices, -1
        for root in (value.root for node in run for value in node.inputs):
            found = self._readers.get((id(indices), root))
            if found and (readers is indices or len(found) < len(readers)):
                readers = found
            if root.node and root.node.call and root.node.stage.phase != "backward":
                made = max(made, root.node.call.index)
        # Products and recomputations read a call's operands; other derivatives also its results.
        reads_operands = run[0].stage.phase == "recompute" or any(
            node.primitive in primitives.PRODUCTS for node in run
        )
        after = bisect.bisect_left(indices, made + (reads_operands and not run[0].body.fused))
        if made >= 0 and after < len(indices) and (indices[after] == made or readers is indices):
            return self._calls[indices[after]]
        before = bisect.bisect_right(readers, cursor) or bisect.bisect_right(readers, reached)
        return self._calls[readers[before - 1]]


def _places(node: Node) -> list[Any]:
    """Where an equation was called from, and where the named layers around it were."""
    if fused := node.body.fused:
        return [(fused.kind, fused.caller), fused.kind]
    frames, marks = node.site.frames, node.site.marks
    return [frames, *(mark.caller for mark in reversed(marks))] if frames else []


def find_optimizer(nodes: Sequence[Node], calls: Sequence[Call]) -> None:
    """Makes one layer of the calls that update the parameters after a backward pass."""
    gradients_before: dict[Call, int] = {}
    count = 0
    for node in nodes:
        if node.stage.phase == "backward":
            count += 1
        elif node.stage.phase == "forward":
            gradients_before.setdefault(node.call, count)

    def may_belong(call: Call) -> bool:
        return bool(call.op and not call.main.body.fused and not call.main.stage.differentiated)

    for call in calls:
        if gradients_before[call] and not call.main.stage.differentiated:
            call.follows_gradient = any(map(_is_gradient, call.sources))
    members = [
        call
        for call in filter(may_belong, calls)
        if call.main.site.in_optimizer or (call.follows_gradient and _updates_parameter(call))
    ]

    layers: dict[int, Layer] = {}
    while members:
        call = members.pop()
        if call.layer is None:
            step = gradients_before[call]
            call.layer = layers.setdefault(step, Layer("optimizer", []))
            call.layer.calls.append(call)
            for source in filter(None, map(producer, call.sources)) if step else ():
                is_light = source.main.primitive in primitives.LIGHT
                if is_light and gradients_before.get(source) == step and may_belong(source):
                    members.append(source)
    for layer in layers.values():
        layer.calls.sort(key=lambda call: call.index)


def _is_gradient(value: Value, depth: int = 2) -> bool:
    """`depth` is how many carries and branches to look through."""
    if node := value.root.node:
        return node.stage.phase == "backward" or bool(node.call and node.call.follows_gradient)
    return depth > 0 and any(_is_gradient(merged, depth - 1) for merged in value.root.merged)


def _updates_parameter(call: Call) -> bool:
    if call.op not in ("add", "sub", "scatter-add"):
        return False
    roots = [value for value, n in call.sources.items() if n == call.size]
    decayed = [v for root in roots if (c := producer(root)) and c.op == "mul" for v in c.sources]
    return any(leaf.role == "parameter" for value in roots + decayed for leaf in value.leaves)
