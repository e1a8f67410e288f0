"""One of Dynamo's graphs, compiled with some of its arguments as constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from ....errors import CompileError, InputError
from ....runtime.call.arrays import as_plain_tensor
from ....runtime.function import Function
from ...driver import compile
from ..fx.storage import is_wrapper
from ..layers import layers_of, named_tensors, patterns_in
from ..torch_compat import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, module_under_torch_compile
from .arguments import Argument, Kind
from .freezing import FrozenWeights
from .layout import from_order, in_order
from .results import Results

# Dynamo makes graphs of their own for the sizes 0 and 1, so these need no further trace.
_DYNAMIC = Dim.AUTO(min=2)


@dataclass(frozen=True)
class Plan:
    graph: GraphModule
    arguments: Sequence[Argument]
    results: Results
    fixed: Sequence[int]
    """The indices of the arguments that are compiled in as constants."""
    is_static: bool

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether each integer that is passed is 2 or more, as it must be to be a dynamic size."""
        return all(args[n] >= 2 for n in self.passed if self.arguments[n].kind is Kind.INTEGER)

    @cached_property
    def passed(self) -> list[int]:
        kinds = ((n, x.kind) for n, x in enumerate(self.arguments) if n not in self.fixed)
        return [n for n, kind in kinds if kind not in (Kind.EXTENT, Kind.UNUSED)]


class Variant:
    def __init__(self, plan: Plan, args: Sequence[Any], options: dict[str, Any]) -> None:
        self._passed = [(n, plan.arguments[n]) for n in plan.passed]
        weights = [n for n in plan.fixed if plan.arguments[n].kind.can_be_frozen]
        self.frozen = FrozenWeights({n: args[n] for n in weights}, options.get("threads"))
        shapes = [
            dict.fromkeys([0] if x.kind is Kind.INTEGER else x.dynamic_axes, _DYNAMIC) or None
            for _, x in self._passed
        ]
        dynamic = {"inputs": tuple(shapes)} if any(shapes) and not plan.is_static else None
        inputs = self._inputs(args)
        if patterns := patterns_in(options.get("keep_float", ())):
            kept = _kept_tensors(patterns)
            options = options | {
                "keep_float": [f"weight{n}" for n in weights if id(args[n]) in kept]
            }
        compiled = compile(_Model(plan, args), inputs, dynamic_shapes=dynamic, **options)
        self._function = Function(compiled._program, options.get("threads"))  # without the stages
        self.writes_weights = len(compiled._program.state) > 8 * (
            compiled._program.key_offset is not None
        )
        for (_, argument), input in zip(self._passed, compiled._signature.inputs, strict=True):
            if input.written and argument.why_not_written:
                raise CompileError(f"The model writes to a tensor {argument.why_not_written}")

    def run(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """Runs the compiled function, or returns None if it does not take these sizes."""
        inputs = self._inputs(args)
        try:
            return self._function(*inputs)
        except InputError:
            try:
                self._function._lay_out(tuple(tuple(x.shape) for x in inputs))
            except InputError:
                return None
            raise

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        """The tensors to pass to the compiled function.

        An integer becomes the size of an empty tensor. A subclass becomes a plain tensor, since
        Dynamo has traced what it does.
        """
        return [
            torch.empty(args[n], 0)
            if x.kind is Kind.INTEGER
            else in_order(as_plain_tensor(args[n]), list(x.order))
            for n, x in self._passed
        ]


def _kept_tensors(patterns: Sequence[str]) -> set[int]:
    """The ids of the tensors that `keep_float` names. A graph knows only a part of the model."""
    if (model := module_under_torch_compile()) is None:
        raise CompileError(
            "keep_float names submodules, but torch.compile was given a function.\n"
            "Give it the nn.Module."
        )
    kept = layers_of([model], patterns).kept
    return {id(tensor) for name, tensor in named_tensors(model) if name in kept}


class _Model(torch.nn.Module):
    def __init__(self, plan: Plan, args: Sequence[Any]) -> None:
        super().__init__()
        self.plan, self.numbers = plan, dict[int, Any]()
        for n in plan.fixed:
            if (argument := plan.arguments[n]).kind.can_be_frozen:
                weight = args[n] if is_wrapper(args[n]) else as_plain_tensor(args[n]).detach()
                self.register_buffer(f"weight{n}", weight)
            else:
                self.numbers[n] = args[n].item() if argument.kind is Kind.FLOAT else args[n]

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        plan, values = self.plan, dict(self.numbers)
        values |= {
            int(name.removeprefix("weight")): x
            for name, x in self.named_buffers(remove_duplicate=False)
        }
        for n, input in zip(plan.passed, inputs, strict=True):
            kind, order = plan.arguments[n].kind, plan.arguments[n].order
            values[n] = input.size(0) if kind is Kind.INTEGER else from_order(input, order)
        for n, argument in enumerate(plan.arguments):
            if argument.kind is Kind.EXTENT:
                values[n] = values[argument.axis_of[0]].size(argument.axis_of[1])
        replay = _Replay(plan.graph, garbage_collect_values=False)
        replay.extra_traceback = False
        with preserve_node_meta():  # errors and remarks then name the user's lines
            replay.run(*map(values.get, range(len(plan.arguments))), enable_io_processing=False)
        return [
            in_order(replay.env[x], list(order)) if isinstance(x, Node) else x  # pyright: ignore[reportArgumentType]
            for x, order in plan.results.computed
        ]


class _Replay(Interpreter):
    def run_node(self, n: Node) -> Any:
        if n.target is SET_GRAD:
            return None
        if n.target is ENTER_AUTOCAST:  # export records it, but traces on without it
            (block := torch.autocast(*self.fetch_args_kwargs_from_env(n)[0])).__enter__()
            return block
        if n.target is EXIT_AUTOCAST:
            return self.env[n.all_input_nodes[0]].__exit__(None, None, None)
        if n.target == "item" and isinstance(number := self.env[n.all_input_nodes[0]], int | float):
            return number
        return super().run_node(n)
