"""Turns the exported graph into the `aten` level, as a rule one op for each node."""

import operator
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation, SSAValue

from ....dialects import aliases, aten, graph
from ....dialects.aten.call import map_leaves
from ....dialects.index import Expr
from ....dialects.source import inherit
from ....dialects.syntax import identifier
from ....dialects.tensor import DType, shape_of, type_of
from ....errors import CompileError
from ....runtime.call import seeds
from ..fx.calls import SYMBOLIC, MissingOperand, Unsupported, name_of, named_arguments
from ..fx.core import CoreGraph
from ..fx.locations import lend_sources, list_places, source_of, source_of_model
from ..shapes.expressions import as_python
from ..shapes.inputs import TensorInput
from ..shapes.served import Served
from ..shapes.sizes import Sizes
from ..torch_compat import pytree
from .builder import GraphBuilder
from .complex import Complex, import_complex, touches_complex
from .control import ControlFlow
from .counts import find_result_size
from .numbers import Numbers
from .operators import append_operator, used_arguments
from .stored import StoredTensors
from .strides import import_strided

# These compute nothing. What they assert is in the types and the ranges of the sizes.
_ASSERTIONS = {
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
}
_FILLS = {"aten.full": "fill_value", "aten.full_like": "fill_value", "aten.scalar_tensor": "s"}
_MOST_PLACES_LISTED = 4


def import_graph(
    core: CoreGraph, inputs: Sequence[TensorInput], served: Served, stored: StoredTensors
) -> graph.FuncOp:
    importer = _Importer(core, served.sizes, stored)
    for input in inputs:
        importer.add_input(input)
    importer.add_requirements(served)
    importer.add_body()
    function = graph.FuncOp(importer.g.block, list(served.sizes.ranges.values()))
    inherit(function, source_of_model(core.graph.nodes).location)
    return function


class _Importer:
    def __init__(self, core: CoreGraph, sizes: Sizes, stored: StoredTensors) -> None:
        self.core, self.sizes, self.stored, self.g = core, sizes, stored, GraphBuilder()
        self.numbers = Numbers(self.g, sizes)
        self.control = ControlFlow(self.g, self.numbers, self._argument, self._inline)
        self.values: dict[Node, Any] = {}
        self.problems: dict[str, dict[str, None]] = {}
        self._entry, self._streams = self.g.block, count()
        self._has_empty_sizes = any(size.most == 0 for size in sizes.ranges.values())

    def add_input(self, input: TensorInput) -> None:
        block = self.g.block
        try:
            value = block.insert_arg(self.numbers.type(input.node.meta["val"]), len(block.args))
            value.name_hint = identifier(input.name)
            self.values[self.core.inputs[input.leaf]] = value
            value.location = NameLoc(StringAttr(input.name), NoneAttr())
        except Unsupported as what:
            self._problem(str(what), f"the input {input.name}")

    def add_requirements(self, served: Served) -> None:
        for slack, message in self.sizes.relations:
            self.g.block.add_op(graph.RequireOp(slack, message))
        conditions = [(code, f"The exported graph needs {x}") for code, x in self.sizes.guards()]
        numbers, seen = Numbers(self.g, served.first_sizes), set[Expr]()
        for code, message in (*conditions, *served.requirements):
            try:
                slack = numbers.slack(code)
            except Unsupported:
                raise CompileError(
                    f"{message}, which Stepwell cannot check.\nGive those axes static sizes."
                ) from None
            if slack not in seen and not self.sizes.holds_in_range(slack):
                seen.add(slack)
                self.g.block.add_op(graph.RequireOp(slack, message))

    def add_body(self) -> None:
        lend_sources(self.core.graph.nodes)
        self.add_calls(self.core.graph)
        last = self._outputs()
        self.refuse_problems()
        self._keep_old_values(last)
        self.g.block.add_ops(last)

    def add_calls(self, nodes: Graph) -> None:
        for node in (node for node in nodes.nodes if node.op == "call_function"):
            self.g.node, name = node, name_of(node)
            try:
                if (value := self._call(node, name)) is not None:
                    self.values[node] = value
            except Unsupported as what:
                if not self._follows_from_a_problem(node):
                    self._problem(
                        f"{name} with {what}" if str(what) else name, str(source_of(node))
                    )
            except MissingOperand:
                pass

    def _call(self, node: Node, name: str) -> Any:
        example = node.meta.get("val")
        if name == "aten._local_scalar_dense":
            if touches_complex(node):
                raise Unsupported("complex numbers")
            return self.numbers.item(example, self._argument(node.args[0]))
        if name in _ASSERTIONS or _is_number(node):  # a number is read where it is used
            return None
        if node.target is operator.getitem:
            results, position = self._argument(node.args)
            return results[position]
        if touches_complex(node):
            return import_complex(self.g, self.numbers, node, self._argument)
        match name:
            case "cond":
                return self.control.cond(node)
            case "while_loop":
                return self.control.while_loop(node)
            case "scan":
                return self.control.scan(node)
            case "map_impl":
                return self.control.map_items(node)
            case "aten.random_key":
                return self._random_key()
            case "aten.as_strided" | "aten.as_strided_scatter":
                return import_strided(self.g, self.numbers, node, self._argument)
            case "aten._assert_scalar":
                return self._assert_sizes(node)
            case "aten._assert_async" | "aten._linalg_check_errors":
                return self._assert_data(node)
        return self._operator(node, name)

    def _operator(self, node: Node, name: str) -> Any:
        example = node.meta.get("val")
        arguments = {key: self._argument(value) for key, value in used_arguments(node).items()}
        find_result_size(self.g, self.numbers, name, arguments, example)
        several = isinstance(example, tuple | list)
        types = list(map(self.numbers.type, example if several else [example]))
        if isinstance(number := arguments.get(_FILLS.get(name, "")), SSAValue):
            return self.g.call("_to_copy", types[0].dtype, types[0].shape, input=number)
        if self._has_empty_sizes and not several and types[0].elements == 0:
            # Nothing has to be computed for it, and so no weight is kept for it.
            return self.g.call("empty", types[0].dtype, types[0].shape, size=types[0].shape)
        results = append_operator(self.g, node, arguments, types) if types else []
        return results if several else results[0]

    def _random_key(self) -> SSAValue:
        """A random key unique to this operator, and to this iteration of each enclosing loop.

        A call's key of 0, which only comparisons use, gives the key 0 for all of them.
        """
        g, state = self.g, self.stored.state(seeds.KEY, np.zeros((), np.int64))
        if state.parent is None:
            state.location = g.source.location
            self._entry.add_op(state)
        key: SSAValue = state.result
        for stream in (next(self._streams), *g.rounds):
            counter = g.call("scalar_tensor", DType.i64, [], s=stream)
            key = g.call("threefry", DType.i64, [], input=key, other=counter)
        return g.call("mul", DType.i64, [], input=key, other=g.cast(state.result, DType.bool))

    def _assert_sizes(self, node: Node) -> None:
        condition = node.args[0].meta["val"] if isinstance(node.args[0], Node) else node.args[0]
        # A symbol that stands for nothing is a stride, an offset, or part of a reported problem.
        if isinstance(condition, torch.SymBool) and not self.numbers.unknown(condition):
            text = re.sub(r"\b[su]\d+\b", self._size_named, as_python(condition))
            self.g.require(self.numbers.slack(as_python(condition)), f"needs {text}")

    def _size_named(self, symbol: re.Match[str]) -> str:
        size = self.numbers.slack(symbol[0])
        return f"({size})" if len(size.terms) > 1 else str(size)

    def _assert_data(self, node: Node) -> None:
        arguments, tensor = named_arguments(node), self._argument(node.args[0])
        if "api_name" in arguments:  # the tensor is LAPACK's status, which is 0 if all is well
            what = f"{arguments['api_name']} got a matrix that is singular or not positive definite"
        else:
            what = arguments.get("assert_msg", "an assertion does not hold")
            tensor = self.g.call("logical_not", DType.bool, shape_of(tensor), input=tensor)
        self.g.require(-self.g.count(tensor, "failures"), f"failed: {what}".rstrip("."))

    def _inline(self, attribute: Any, arguments: Sequence[Any]) -> Sequence[SSAValue]:
        nodes, outer = attribute.meta["val"], self.g.node
        self.values.update(zip(nodes.find_nodes(op="placeholder"), arguments, strict=True))
        lend_sources(nodes.nodes, outer)
        self.add_calls(nodes)
        self.g.node, (results,) = outer, nodes.output_node().args
        return list(map(self._result, pytree.tree_leaves(results)))

    def _outputs(self) -> list[Operation]:
        results: list[SSAValue] = []
        writes: list[graph.WriteOp] = []
        returned = (x for x in self.core.results if isinstance(x, Node))
        for target, value in (*self.core.writes.items(), *((None, x) for x in returned)):
            self.g.node = value
            try:
                if target is None:
                    results.append(self._result(value))
                else:
                    writes.append(self._write(target, value))
            except Unsupported as what:
                if not self._follows_from_a_problem(value):
                    self._problem(str(what), str(self.g.source))
            except MissingOperand:
                pass
        return [*writes, graph.ReturnOp(results)]

    def _result(self, node: Any) -> SSAValue:
        if not isinstance(node, Node) or _is_number(node):
            return self.numbers.tensor(node.meta["val"] if isinstance(node, Node) else node)
        self.numbers.type(node.meta["val"])  # which refuses a complex one
        return self._value(node)

    def _write(self, target: Node, value: Node) -> graph.WriteOp:
        new, old = self._result(value), self._value(target)
        write = graph.WriteOp(new, old)
        source = source_of(value)  # an input that is only stored has no line
        write.location = (source if source.line else source_of_model(value.graph.nodes)).location
        if new.type != old.type:
            raise Unsupported(f"a write that changes the shape or the dtype of {target.name}")
        return write

    def _keep_old_values(self, last: Sequence[Operation]) -> None:
        """Clones each returned or written value that one of the writes would overwrite.

        Export's writes and results all happen at once, but ours happen in order.
        """
        for op in last:
            for position, value in enumerate(op.operands):
                is_target = isinstance(op, graph.WriteOp) and position == 1
                if not is_target and (writes := aliases.overwrites(value)):
                    clone = aten.CloneOp(type_of(value), input=value)
                    clone.location, clone.result.name_hint = writes[0].location, "old"
                    self.g.block.add_op(clone)
                    op.operands[position] = clone.result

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

    def _follows_from_a_problem(self, node: Any) -> bool:
        """Whether the node uses a data-dependent size that an unsupported operator would define."""
        examples = [n.meta.get("val") for n in getattr(node, "all_input_nodes", ())]
        examples += [node.meta.get("val")] if _is_number(node) else []
        numbers = (n for x in pytree.tree_leaves(examples) for n in getattr(x, "shape", [x]))
        return bool(self.problems) and any(map(self.numbers.unknown, numbers))

    def _argument(self, value: Any) -> Any:
        return map_leaves(value, lambda leaf: self._value(leaf) if isinstance(leaf, Node) else leaf)

    def _value(self, node: Node) -> Any:
        if _is_number(node):
            return self.numbers.operand(node.meta["val"])
        if node not in self.values:
            if node not in self.stored.tensors:
                raise MissingOperand
            self.values[node] = self._stored(node)
        return self.values[node]

    def _stored(self, node: Node) -> SSAValue | Complex:
        tensor = self.stored.tensors[node].tensor
        parts = ("real", "imag") if tensor.is_complex() else ("",)
        self.numbers.type(tensor.real if tensor.is_complex() else tensor)
        ops = [self.stored.op(node, part) for part in parts]
        for op in (op for op in ops if op.parent is None):
            op.location = self.g.source.location  # that of its first user
            self._entry.add_op(op)
        return Complex(*(op.result for op in ops)) if tensor.is_complex() else ops[0].result


def _is_number(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), SYMBOLIC | int | float)
