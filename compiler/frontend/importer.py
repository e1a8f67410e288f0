"""Turns the exported graph into the `aten` level, one op for each node."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import aliases, aten, graph
from ...dialects.aten.call import map_leaves
from ...dialects.index import Expr, maximum
from ...dialects.syntax import identifier
from ...dialects.tensor import DType, TensorType, shape_of, type_of
from ...errors import CompileError
from ...lowering.compilation import Weights
from ...lowering.operators import LOWERINGS
from .calls import DTYPES, Unsupported, defaults, named_arguments
from .inputs import TensorInput
from .locations import lend_sources, list_places, module_of, source_of
from .sizes import Sizes
from .stored import STATE_WRITES, StoredTensors

# The result's type says all that these do: every tensor is dense, row-major and on the CPU.
_IN_THE_TYPE = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
    "half_to_float",
}
# These compute nothing. What they assert is in the types and the ranges of the sizes.
_ASSERTIONS = {
    "aten._assert_tensor_metadata",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
}
_SYMBOLIC = torch.SymInt | torch.SymBool | torch.SymFloat
_MOST_PLACES_LISTED = 4


class _MissingOperand(Exception):
    """An operand could not be imported, and that is reported already."""


def import_graph(
    program: ExportedProgram, inputs: Sequence[TensorInput], sizes: Sizes, weights: Weights
) -> graph.FuncOp:
    importer = _Importer(program, sizes, weights)
    for input in inputs:
        importer.add_input(input)
    lend_sources(program.graph.nodes)
    importer.add_calls(program.graph)
    importer.add_outputs()
    importer.refuse_problems()
    for slack, text in sizes.guards():
        importer.require(slack, text)
    return graph.FuncOp(importer.block, [])


class _Importer:
    def __init__(self, program: ExportedProgram, sizes: Sizes, weights: Weights) -> None:
        self.program, self.sizes = program, sizes
        self.stored = StoredTensors(program, weights)
        self.block = Block()
        self.values: dict[Node, Any] = {}
        self.problems: dict[str, dict[str, None]] = {}

    def add_input(self, input: TensorInput) -> None:
        try:
            value = self.block.insert_arg(self._type(input.node.meta["val"]), len(self.block.args))
            value.name_hint, self.values[input.node] = identifier(input.name), value
            value.location = NameLoc(StringAttr(input.name), NoneAttr())
        except Unsupported as what:
            self._problem(str(what), f"the input {input.name}")

    def add_calls(self, nodes: Graph) -> None:
        for node in nodes.nodes:
            if node.op == "call_function":
                self._call(node)

    def _call(self, node: Node) -> None:
        name = str(
            getattr(node.target, "overloadpacket", None)
            or getattr(node.target, "__name__", node.target)
        )
        try:
            if node.target is operator.getitem:
                results, position = self._argument(node.args)
                self.values[node] = results[position]
            elif node.target is torch.ops.higher_order.cond:
                self._branching(node)
            elif name == "prims.copy_strided":  # strides are no part of a value
                value = self._argument(node.args[0])
                clone = aten.CloneOp(type_of(value), input=value)
                self.values[node] = self._append(clone, node).results[0]
            elif name == "aten._assert_scalar":
                self._assertion(node)
            elif name not in _ASSERTIONS and not _is_size_arithmetic(node):
                self._operator(node, name)
        except Unsupported as what:
            self._problem(f"{name} with {what}" if str(what) else name, str(source_of(node)))
        except _MissingOperand:
            pass

    def add_outputs(self) -> None:
        results: list[SSAValue] = []
        writes: list[graph.WriteOp] = []
        specs = self.program.graph_signature.output_specs
        for spec, value in zip(specs, _outputs_of(self.program.graph), strict=True):
            place = str(source_of(value)) if isinstance(value, Node) else "the result"
            try:
                if spec.kind is not OutputKind.USER_OUTPUT:
                    writes.append(self._write(spec, value))
                elif isinstance(spec.arg, TensorArgument):
                    results.append(self._argument(value))
            except Unsupported as what:
                self._problem(str(what), place)
            except _MissingOperand:
                pass
        last = [*writes, graph.ReturnOp(results)]
        self._keep_old_values(last)
        self.block.add_ops(last)

    def _write(self, spec: OutputSpec, value: Node) -> graph.WriteOp:
        """Export lists the last value of each tensor that the model writes among the results."""
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            inputs = self.program.graph.find_nodes(op="placeholder")
            target = next(node for node in inputs if node.name == spec.target)
        elif spec.kind in STATE_WRITES and spec.target:
            target = self.stored.nodes[spec.target]
        else:
            raise Unsupported("a side effect that is no write to a tensor")
        write = graph.WriteOp(self._value(value), self._value(target))
        write.location = source_of(value).location
        if write.value.type != write.target.type:
            raise Unsupported(f"a write that changes the shape or the dtype of {spec.target}")
        return write

    def _keep_old_values(self, last: Sequence[Operation]) -> None:
        """Export's writes and results all happen at once. Ours are in order, and need clones."""
        for op in last:
            for position, value in enumerate(op.operands):
                is_target = isinstance(op, graph.WriteOp) and position == 1
                if not is_target and (writes := aliases.overwrites(value)):
                    clone = aten.CloneOp(type_of(value), input=value)
                    clone.location, clone.result.name_hint = writes[0].location, "old"
                    self.block.add_op(clone)
                    op.operands[position] = clone.result

    def require(self, slack: Expr, text: str) -> None:
        first = self.block.first_op
        assert first is not None
        self.block.insert_op_before(
            graph.RequireOp(slack, f"The exported graph needs {text}"), first
        )

    def refuse_problems(self) -> None:
        if not self.problems:
            return
        lines = ["The model uses what Stepwell does not support:"]
        for what, places in self.problems.items():
            lines.append(f"  {what}, at {list_places(list(places), _MOST_PLACES_LISTED)}")
        lines.append(
            "Write those parts with the operators and dtypes in docs/operators.md, or compile the "
            "model without them. CONTRIBUTING.md shows how to add an operator."
        )
        raise CompileError("\n".join(lines))

    def _problem(self, what: str, place: str) -> None:
        self.problems.setdefault(what, {})[place] = None

    def _assertion(self, node: Node) -> None:
        condition = node.args[0].meta["val"] if isinstance(node.args[0], Node) else node.args[0]
        if isinstance(condition, torch.SymBool):
            try:
                slack = self.sizes.read(str(condition.node.expr))
            except Unsupported:
                if self.problems:  # it is about the result of an operator that is reported
                    return
                raise
            self.block.add_op(
                graph.RequireOp(slack, f"The model at {source_of(node)} needs {slack} >= 0")
            )

    def _branching(self, node: Node) -> None:
        condition, if_true, if_false, operands = cast(Any, node.args)
        values, outside = self._argument(operands), self.block
        types = list(map(self._type, node.meta["val"]))
        condition, branches = self._condition(condition, node), [Block(), Block()]
        try:
            for self.block, attribute in zip(branches, (if_true, if_false), strict=True):
                nodes = attribute.graph.owning_module.get_submodule(attribute.target).graph
                self.values.update(zip(nodes.find_nodes(op="placeholder"), values, strict=True))
                lend_sources(nodes.nodes, outer=node)
                self.add_calls(nodes)
                self.block.add_op(graph.YieldOp(self._argument(_outputs_of(nodes))))
        finally:
            self.block = outside
        self.values[node] = self._append(graph.IfOp(condition, branches, types), node).results

    def _condition(self, condition: Node | bool, node: Node) -> SSAValue:
        example = condition.meta["val"] if isinstance(condition, Node) else condition
        if isinstance(example, torch.Tensor):
            value = self._argument(condition)
        else:  # a condition on sizes holds where its slack is not negative
            slack = self.sizes.read(str(example))
            scalar = LOWERINGS["aten.scalar_tensor"].op_type
            holds = scalar(TensorType.of(DType.bool, []), s=maximum(slack + 1, 0))
            value = self._append(holds, node).results[0]
        if type_of(value).dtype is DType.bool:
            return value
        as_bool = aten.ToCopyOp(TensorType.of(DType.bool, shape_of(value)), input=value)
        return self._append(as_bool, node).results[0]

    def _operator(self, node: Node, name: str) -> None:
        if name not in LOWERINGS:
            raise Unsupported
        lowering, usual = LOWERINGS[name], defaults(node)
        arguments: dict[str, Any] = {}
        for key, value in named_arguments(node).items():
            if key in lowering.op_type.parameters():
                arguments[key] = value
            elif key not in _IN_THE_TYPE and value is not None and value != usual.get(key):
                raise Unsupported(f"the argument {key}")

        example = node.meta["val"]
        several = isinstance(example, tuple | list)
        arguments = {key: self._argument(value) for key, value in arguments.items()}
        op = lowering.op_type(list(map(self._type, example if several else [example])), **arguments)
        try:
            op.verify_()
        except VerifyException:
            raise Unsupported(f"the overload {node.target}") from None
        if lowering.refusal and (what := lowering.refusal(op)):
            raise Unsupported(what)

        self._append(op, node)
        self.values[node] = op.results if several else op.result

    def _append(self, op: Operation, node: Node) -> Operation:
        op.location = source_of(node).location
        for result in op.results:
            result.name_hint = _result_name(node, op)
        self.block.add_op(op)
        return op

    def _argument(self, value: Any) -> Any:
        return map_leaves(value, lambda leaf: self._value(leaf) if isinstance(leaf, Node) else leaf)

    def _value(self, node: Node) -> Any:
        if node not in self.values:
            example = node.meta.get("val")
            if node in self.stored.tensors:
                self.values[node] = self._stored(node)
            elif isinstance(example, int | float):
                return example
            elif _is_size_arithmetic(node):
                return self._size(example)
            else:
                raise _MissingOperand
        return self.values[node]

    def _size(self, example: Any) -> Expr:
        if self.problems and any(str(s).startswith("u") for s in example.node.expr.free_symbols):
            raise _MissingOperand  # a size that comes from data
        if not isinstance(example, torch.SymInt):
            raise Unsupported("a float or a bool that is computed from a dynamic size")
        return self.sizes.of(example)

    def _stored(self, node: Node) -> SSAValue:
        self._type(self.stored.tensors[node])
        op = self.stored.op(node)
        if op.parent is None:
            self.block.add_op(op)
        return op.result

    def _type(self, tensor: Any) -> TensorType:
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise Unsupported("a value that is not a dense tensor")
        if not tensor.is_cpu:
            raise Unsupported(f"a tensor on the device {tensor.device}")
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"the dtype {str(tensor.dtype).removeprefix('torch.')}")
        return TensorType.of(DTYPES[tensor.dtype], map(self.sizes.of, tensor.shape))


def _outputs_of(nodes: Graph) -> Sequence[Any]:
    (values,) = nodes.output_node().args
    assert isinstance(values, Sequence)
    return values


def _is_size_arithmetic(node: Node) -> bool:
    """Such nodes need no op: their value is an expression, which goes where it is used."""
    is_number = isinstance(node.meta.get("val"), _SYMBOLIC | int | float)
    return is_number and node.target is not torch.ops.aten._local_scalar_dense.default


def _result_name(node: Node, op: Operation) -> str:
    """The layer's own name where it has one, so `self.query(x)` gives `%query`."""
    path, kind = module_of(node)
    name = path.rpartition(".")[2]
    is_plumbing = op.name in ("aten.view", "aten.permute", "aten.expand")
    if kind.startswith("torch.nn.modules.") and name and not name.isdigit() and not is_plumbing:
        return identifier(name)
    return identifier(
        op.name.partition(".")[2].lstrip("_").removeprefix("native_").partition("_legit")[0]
    )
