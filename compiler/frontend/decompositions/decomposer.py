"""Turns an exported graph into one of core operators that write nothing.

Each distinct call is decomposed once. A layer that equals an earlier one only replays the result.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import rebind_unbacked

from ....errors import CompileError
from ..fx.calls import SYMBOLIC, fake_mode_of, name_of, outputs_of, targets_in
from ..fx.core import CoreGraph, Stored, number
from ..fx.layouts import key_of, layout_of, settings
from ..torch_compat import (
    FakeTensor,
    OpOverload,
    composites_kept_whole,
    convolution_libraries_ignored,
    fake_alias,
    is_composite,
    nesting_change,
    with_symbolic_kernels,
)
from .arguments import Arguments
from .custom import custom_operators, users_formula
from .dead_code import erase_dead_nodes
from .expansion import Recorder, Step
from .functional import FunctionalGraph, Tensor, resolved
from .quantised.pt2e import formulas_of
from .table import WHOLE, decompositions
from .wrappers import Wrapper


@dataclass(frozen=True)
class _Expansion:
    steps: Sequence[Step]
    result: Any


def decompose(program: ExportedProgram, on_node: Callable[[Node], None]) -> CoreGraph:
    """Decomposes the program into core operators. `on_node` is called before each node."""
    table = decompositions() | formulas_of(targets_in(program))
    if custom := {x: f for x, f in custom_operators(program).items() if not users_formula(x)}:
        with suppress(Exception):  # then they stay, and are reported as unsupported
            return _Decomposer(program, table | custom, on_node).run()
    return _Decomposer(program, table, on_node).run()


class _Decomposer:
    def __init__(
        self,
        program: ExportedProgram,
        table: Mapping[Any, Callable[..., Any]],
        on_node: Callable[[Node], None],
    ) -> None:
        self._program, self._table, self._on_node = program, table, on_node
        self._mode = fake_mode_of(program)
        self._expansions: dict[Hashable, _Expansion] = {}
        self._layouts: dict[int, tuple[int, FakeTensor]] = {}
        self._distinct_layouts: dict[Hashable, int] = {}
        self._f = FunctionalGraph(self._call, self._constant)
        self._arguments = Arguments(program, self._f)

    def run(self) -> CoreGraph:
        program, f, arguments = self._program, self._f, self._arguments
        self._mode.epoch += 1  # or `nonzero` would answer with the symbol of the first trace
        with with_symbolic_kernels(), convolution_libraries_ignored(), self._mode:
            outputs = self._walk(program.graph_module, list(arguments.given.values()))
            f.origin = None
            results = self._results(f.nodes(outputs))
        f.graph.output((*(writes := arguments.writes()).values(), *results))
        erase_dead_nodes(f.graph, self._mode.shape_env)
        arguments.refuse_shared_memory(writes)
        return CoreGraph(f.graph, arguments.inputs, arguments.stored, results, writes)

    def _results(self, outputs: Sequence[Any]) -> list[Any]:
        """The user's results among the outputs. The other outputs are recorded as writes.

        A program that came functionalised lists the last values of what it writes among its
        outputs.
        """
        specs, results = self._program.graph_signature.output_specs, list[Any]()
        for spec, traced, output in zip(
            specs, outputs_of(self._program.graph), outputs, strict=True
        ):
            if isinstance(traced, Node) and not isinstance(output, Node | None):
                output = self._f.add("call_function", number, (), {}, output)  # it is known by now
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(output)
            elif spec.target is not None:
                written = self._arguments.given[spec.target].value
                written.node, written.version = output, 1
        return results

    def _constant(self, step: Step) -> Node:
        node = self._f.add("get_attr", "constant", (), {}, step.example)
        self._arguments.stored[node] = Stored("constant", step.args[0], "constant")
        return node

    def _walk(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for first, *others in _groups(module.graph):
            self._f.origin = first
            self._on_node(first)
            if others:
                values |= self._transformed([first, *others], values)
            elif first.op == "get_attr":
                values[first] = operator.attrgetter(str(first.target))(module)
            elif first.op == "call_function":
                values[first] = self._node(first, *map_arg((first.args, first.kwargs), values.get))
        return map_arg(module.graph.output_node().args[0], values.get)

    def _node(self, node: Node, args: Any, kwargs: Any) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, SYMBOLIC | int | float) and not _reads_a_tensor(target):
            return example  # it follows from sizes, by the formula that it holds
        if name_of(node) == "wrap_with_set_grad_enabled":
            return self._walk(args[1], args[2:])
        if name_of(node) == "wrap_with_autocast":
            with torch.autocast(*args[:3], cache_enabled=False):
                return self._walk(args[4], args[5:])
        if name_of(node) == "with_effects":
            results = self._call(args[1], args[2:], kwargs, node)
            return [None, *(results if isinstance(results, list | tuple) else [results])]
        if isinstance(target, OpOverload):
            return self._call(target, args, kwargs, node)
        regions = [self._region(x) if isinstance(x, GraphModule) else x for x in args]
        args, kwargs = self._f.nodes((regions, kwargs))
        return self._f.tensors_of(self._f.add("call_function", target, args, kwargs, example))

    def _region(self, module: GraphModule) -> Node:
        """Decomposes the body of a branch or a loop, and returns a node that holds its graph."""
        outer, self._f = self._f, (f := FunctionalGraph(self._call, self._constant))
        given = [
            f.tensors_of(f.add("placeholder", x.name, (), {}, x.meta.get("val")))
            for x in module.graph.find_nodes(op="placeholder")
        ]
        f.graph.output(f.nodes(self._walk(module, given)))
        self._f = outer
        if any(isinstance(x, Tensor) and x.value.owner.version for x in given):
            raise CompileError(
                "A branch or a loop writes to a tensor from outside it.\n"
                "Write to a clone, and return that."
            )
        return outer.add("get_attr", "region", (), {}, f.graph)

    def _transformed(self, nodes: Sequence[Node], values: Mapping[Node, Any]) -> dict[Node, Any]:
        """Decomposes the nodes of a `vmap` as one call: its tensors have no layout of their own."""
        inside = set(nodes)
        read = list({x: None for node in nodes for x in node.all_input_nodes if x not in inside})
        used = [node for node in nodes if not inside.issuperset(node.users)]

        def run(*operands: Any) -> list[Any]:
            known = dict(zip(read, operands, strict=True))
            for node in nodes:
                args, kwargs = map_arg((node.args, node.kwargs), known.get)
                known[node] = node.target(*args, **kwargs)  # pyright: ignore[reportCallIssue]
            return [known[node] for node in used]

        return dict(zip(used, self._call(run, [values[x] for x in read], {}), strict=True))

    def _call(self, function: Any, args: Any, kwargs: Any, node: Node | None = None) -> Any:
        operands: list[Tensor] = []

        def of_other(value: Any) -> Hashable:
            if isinstance(value, Wrapper):
                return object(), key_of(value.inner, of_other)
            if not isinstance(value, Tensor):
                return object()
            operands.append(value)
            return self._layout(value.value.example), value.value.requires_grad

        key = function, key_of((args, kwargs), of_other), settings()
        if (expansion := self._expansions.get(key)) is None:
            expansion = self._expand(function, (args, kwargs), operands, node)
            if not any(step.symbols for step in expansion.steps):
                self._expansions[key] = expansion
        self._f.replay(expansion.steps, operands)
        return Wrapper.mapped(expansion.result, lambda x: resolved(x, operands))

    def _layout(self, example: FakeTensor) -> int:
        """A small integer that identifies the layout, since formulas are slow to read and hash."""
        if id(example) not in self._layouts:
            n = self._distinct_layouts.setdefault(layout_of(example), len(self._distinct_layouts))
            self._layouts[id(example)] = n, example  # which keeps its id in use
        return self._layouts[id(example)][0]

    def _expand(
        self, function: Any, arguments: Any, operands: Sequence[Tensor], node: Node | None
    ) -> _Expansion:
        fakes = [
            fake_alias(x.value.example).requires_grad_(x.value.requires_grad) for x in operands
        ]
        given = iter(fakes)
        args, kwargs = Wrapper.rebuilt(
            arguments, lambda x: next(given) if isinstance(x, Tensor) else x
        )
        is_ours = function in WHOLE or (function in self._table and is_composite(function))
        recorder = Recorder(self._table, self._mode, fakes)
        with composites_kept_whole() if is_ours else nullcontext(), recorder:
            result = function(*args, **kwargs)
        recorder.assert_what_is_new()
        if node is not None:
            rebind_unbacked(self._mode.shape_env, node, result)
            result = recorder.with_strides_of(result, node.meta.get("val"))
        return _Expansion(recorder.steps, Wrapper.taken_apart(result, recorder.refs))


def _reads_a_tensor(target: Any) -> bool:
    return torch.Tag.data_dependent_output in getattr(target, "tags", ())


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """Yields each node as a group of one, but all the nodes of a `vmap` as one group."""
    group, depth = list[Node](), 0
    for node in graph.nodes:
        if node.op == "call_function" or depth == 0:
            group.append(node)
        else:
            yield [node]
        if (depth := depth + nesting_change(node.target)) == 0:
            yield group
            group = []
