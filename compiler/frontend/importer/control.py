"""`torch.cond` becomes `graph.if`, and `while_loop`, `scan` and `map` become `graph.repeat`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node
from xdsl.ir import Block, SSAValue

from ....dialects import graph
from ....dialects.index import size
from ....dialects.tensor import DType, shape_of, type_of
from ..fx.calls import Unsupported
from .builder import GraphBuilder
from .numbers import Numbers


@dataclass(frozen=True)
class ControlFlow:
    g: GraphBuilder
    numbers: Numbers
    read: Callable[[Any], Any]
    inline: Callable[[Node, Sequence[Any]], Sequence[SSAValue]]
    """Imports the graph that a node names, for given arguments, and returns its results."""

    def cond(self, node: Node) -> Sequence[SSAValue]:
        predicate, *graphs, operands = cast(Any, node.args)
        g, values = self.g, self.read(operands)
        example = predicate.meta["val"] if isinstance(predicate, Node) else predicate
        is_tensor = isinstance(example, torch.Tensor)
        condition = g.cast(
            self.read(predicate) if is_tensor else self.numbers.tensor(example), DType.bool
        )

        blocks, yields = [Block(), Block()], []
        for block, branch in zip(blocks, graphs, strict=True):
            with g.inside(block), self.numbers.scope():
                yields.append(self.inline(branch, values))
        inner = {
            op.size_name.data for b in blocks for op in b.walk() if isinstance(op, graph.SizeOp)
        }
        for result, *pair in zip(node.meta["val"], *yields, strict=True):
            self._choose_sizes(result, condition, pair, inner)

        types = list(map(self.numbers.type, node.meta["val"]))
        for block, results in zip(blocks, yields, strict=True):
            with g.inside(block):
                g.append(
                    graph.YieldOp(
                        [g.reshape(x, t.shape) for x, t in zip(results, types, strict=True)]
                    )
                )
        return g.append(graph.IfOp(condition, blocks, types))

    def _choose_sizes(
        self, result: Any, condition: SSAValue, pair: list[SSAValue], inner: set[str]
    ) -> None:
        """Computes the result's sizes where the branches' shapes differ, before either runs."""
        g = self.g
        for extent, *choices in zip(result.shape, *map(shape_of, pair), strict=True):
            if not self.numbers.unknown(extent):
                continue
            if any(variable.name in inner for choice in choices for variable in choice.variables):
                raise Unsupported("a result whose shape depends on data in a branch")
            input, other = (g.call("scalar_tensor", DType.i64, [], s=choice) for choice in choices)
            chosen = g.call(
                "where", DType.i64, [], condition=g.reshape(condition, []), input=input, other=other
            )
            self.numbers.learn(extent, g.size_from_data(chosen, "chosen"))

    def while_loop(self, node: Node) -> Sequence[SSAValue]:
        test, body, first, constants = cast(Any, node.args)
        g, first, constants = self.g, self.read(first), self.read(constants)
        if not all(isinstance(value, SSAValue) for value in first):
            raise Unsupported("a Python number among the values that it carries")

        def with_condition(values: Sequence[SSAValue]) -> list[SSAValue]:
            with self.numbers.scope():
                (goes_on,) = self.inline(test, [*values, *constants])
                return [g.cast(goes_on, DType.bool), *values]

        initial, counter = with_condition(first), g.new_size_name("round")
        block = Block(arg_types=list(map(type_of, initial)))
        with g.inside(block, counter), self.numbers.scope():
            following = with_condition(self.inline(body, [*block.args[1:], *constants]))
            if [value.type for value in following] != list(block.arg_types):
                raise Unsupported("a value that changes its shape")
            g.append(graph.YieldOp(following))
        return g.append(graph.RepeatOp(counter, None, initial, block))[1:]

    def scan(self, node: Node) -> Sequence[SSAValue]:
        body, first, sequences, constants = cast(Any, node.args)
        return self._along(node, body, *map(self.read, (first, sequences, constants)))

    def map_items(self, node: Node) -> Sequence[SSAValue]:
        body, sequences, constants = cast(Any, node.args)
        return self._along(node, body, (), self.read(sequences), self.read(constants))

    def _along(
        self,
        node: Node,
        body: Node,
        first: Sequence[SSAValue],
        sequences: Sequence[SSAValue],
        constants: Sequence[Any],
    ) -> Sequence[SSAValue]:
        """Builds the loop of a `scan` or a `map`.

        Each iteration reads one item of each sequence, and writes one item of each stacked result.
        """
        g, counter, carried = self.g, self.g.new_size_name("round"), len(first)
        stacked = map(self.numbers.type, node.meta["val"][carried:])
        initial = [*first, *(g.call("empty", t.dtype, t.shape, size=t.shape) for t in stacked)]
        block = Block(arg_types=list(map(type_of, initial)))
        with g.inside(block, counter), self.numbers.scope():
            items = [
                g.call(
                    "select", type_of(x).dtype, shape_of(x)[1:], input=x, dim=0, index=size(counter)
                )
                for x in sequences
            ]
            results = self.inline(body, [*block.args[:carried], *items, *constants])
            at = g.call("scalar_tensor", DType.i64, [], s=size(counter))
            written = [
                g.call(
                    "index_put", type_of(x).dtype, shape_of(x), input=x, indices=[at], values=item
                )
                for x, item in zip(block.args[carried:], results[carried:], strict=True)
            ]
            g.append(graph.YieldOp([*results[:carried], *written]))
        return g.append(graph.RepeatOp(counter, shape_of(sequences[0])[0], initial, block))
