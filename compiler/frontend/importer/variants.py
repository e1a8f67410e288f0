"""Imports a model that takes other paths at small sizes: a `graph.if` picks each call's graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from ....dialects import graph
from ....dialects.index import Expr, maximum, minimum
from ....dialects.tensor import DType, shape_of, type_of
from .builder import GraphBuilder


@dataclass(frozen=True)
class Outputs:
    results: list[SSAValue]
    writes: list[graph.WriteOp]
    """They are in no block yet."""


@dataclass(frozen=True)
class Variant:
    slack: Expr
    """Not negative at the sizes that it serves."""
    build: Callable[[], Outputs]
    """Appends its ops to the current block."""


def choose(g: GraphBuilder, variants: Sequence[Variant], usual: Callable[[], Outputs]) -> Outputs:
    if not variants:
        return usual()
    first, *others = variants
    holds = minimum(maximum(first.slack + 1, 0), 1)
    condition = g.call("scalar_tensor", DType.bool, [], s=holds)
    blocks, outputs = [Block(), Block()], list[Outputs]()
    for block, build in zip(blocks, (first.build, lambda: choose(g, others, usual)), strict=True):
        with g.inside(block):
            outputs.append(build())

    writes = {write.target: write for each in outputs for write in each.writes}
    types = [type_of(x) for x in (*outputs[1].results, *writes)]
    for block, each in zip(blocks, outputs, strict=True):
        written = {write.target: write.value for write in each.writes}
        values = [*each.results, *(written.get(target, target) for target in writes)]
        with g.inside(block):
            pairs = zip(values, types, strict=True)
            g.append(graph.YieldOp([g.reshape(value, type.shape) for value, type in pairs]))
    chosen, count = g.append(graph.IfOp(condition, blocks, types)), len(outputs[1].results)

    merged: list[graph.WriteOp] = []
    for value, (target, write) in zip(chosen[count:], writes.items(), strict=True):
        assert shape_of(value) == shape_of(target)
        merged.append(graph.WriteOp(value, target))
        merged[-1].location = write.location
    for write in (write for each in outputs for write in each.writes):
        write.drop_all_references()
    return Outputs(list(chosen[:count]), merged)
