"""Appends ops to the graph, for the importer and the nodes that take more than one op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.fx import Node
from xdsl.ir import Block, Operation, SSAValue

from ....dialects import graph, index
from ....dialects.index import Expr, Index, at_most
from ....dialects.source import Source
from ....dialects.syntax import data_size_name, identifier, short_name
from ....dialects.tensor import DType, TensorType, shape_of, type_of
from ....lowering.to_kernel.operators import LOWERINGS
from ..fx.locations import module_of, source_of


class GraphBuilder:
    """Appends ops to `block`, giving each the source line and the name of `node`."""

    def __init__(self) -> None:
        self.block = Block()
        self.node: Node | None = None
        self.rounds: tuple[Expr, ...] = ()
        """The counters of the loops that `block` lies in."""
        self._data_size_names: set[str] = set()

    @property
    def source(self) -> Source:
        return Source() if self.node is None else source_of(self.node)

    @contextmanager
    def inside(self, block: Block, counter: str | None = None) -> Iterator[None]:
        outside, self.block = (self.block, self.node, self.rounds), block
        self.rounds += () if counter is None else (index.size(counter),)
        try:
            yield
        finally:
            self.block, self.node, self.rounds = outside

    def append(self, op: Operation) -> Sequence[SSAValue]:
        op.location = self.source.location
        for result in op.results:
            result.name_hint = _result_name(self.node, op)
        self.block.add_op(op)
        return op.results

    def call(
        self, name: str, dtype: DType, shape: Sequence[Index], /, **arguments: Any
    ) -> SSAValue:
        op_type = LOWERINGS[f"aten.{name}"].op_type
        return self.append(op_type(TensorType.of(dtype, shape), **arguments))[0]

    def cast(self, tensor: SSAValue, dtype: DType) -> SSAValue:
        if type_of(tensor).dtype is dtype:
            return tensor
        return self.call("_to_copy", dtype, shape_of(tensor), input=tensor)

    def reshape(self, tensor: SSAValue, shape: Sequence[Index]) -> SSAValue:
        if shape_of(tensor) == tuple(shape):
            return tensor
        return self.call("view", type_of(tensor).dtype, shape, input=tensor, size=shape)

    def permute(self, tensor: SSAValue, order: Sequence[int]) -> SSAValue:
        shape = [shape_of(tensor)[axis] for axis in order]
        return self.call("permute", type_of(tensor).dtype, shape, input=tensor, dims=order)

    def new_size_name(self, name: str) -> str:
        self._data_size_names.add(found := data_size_name(name, self._data_size_names))
        return found

    def size_from_data(self, number: SSAValue, name: str) -> Expr:
        """Makes a data-dependent size from a one-element tensor. A negative value gives 0."""
        op = graph.SizeOp(self.new_size_name(name), self.cast(number, DType.i64))
        self.append(op)
        return index.size(op.size_name.data)

    def count(self, mask: SSAValue, name: str = "count") -> Expr:
        return self.size_from_data(
            self.call("sum", DType.i64, [], input=self.cast(mask, DType.bool)), name
        )

    def require(self, slack: Index, what: str) -> None:
        if not at_most(0, slack):
            self.append(graph.RequireOp(Expr.of(slack), f"The model at {self.source} {what}"))


def _result_name(node: Node | None, op: Operation) -> str:
    """A name for the op's result: the layer's if it has one, so `self.query(x)` gives `%query`."""
    path, kind = ("", "") if node is None else module_of(node)
    name = path.rpartition(".")[2]
    is_plumbing = op.name in ("aten.view", "aten.permute", "aten.expand")
    if kind.startswith("torch.nn.modules.") and name and not name.isdigit() and not is_plumbing:
        return identifier(name)
    return identifier(short_name(op.name.partition(".")[2]))
