"""The entry point that `torch.compile` finds under the name "stepwell"."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from ....errors import CompileError
from ....runtime.forks import COMPILING
from .arguments import Kind, arguments_of, symbol_places
from .layout import hint_of
from .results import Results
from .variant import SET_GRAD, Plan, Variant
from .wrapped import WrappedResults

_OPTIONS = "freezing", "threads", "precision", "keep_float", "target", "disable", "cache"
_MOST_VARIANTS = 64
# What a graph switches stays so for the code after it.
_SWITCHES = (
    *(SET_GRAD, torch.set_autocast_enabled, torch.set_autocast_cache_enabled),
    *(torch.set_autocast_dtype, torch.set_autocast_cpu_enabled, torch.set_autocast_cpu_dtype),
)


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Returns the callable that runs one of Dynamo's graphs.

    A `CompileError` is put off until the call, since Dynamo would bury it in an error of its own.
    """
    try:
        if mode not in (None, "default") or set(options or ()) - set(_OPTIONS):
            raise CompileError(
                f"The stepwell backend does not know {mode or dict(options or {})!r}.\n"
                f"It has no modes, and its options are {', '.join(_OPTIONS)}."
            )
        return _Graph(graph, example_inputs, dict(options or {})).run
    except CompileError as error:
        message = str(error)

    def refuse(*_: object) -> None:
        raise CompileError(message)

    return refuse


class _Graph:
    """One of Dynamo's graphs, compiled on its first call.

    Only then are there real tensors, and no tracer at work.
    """

    def __init__(
        self, graph: GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._places, self._wrapped = symbol_places(graph), WrappedResults(graph)
        hints = {symbol: hint_of(examples[n]) for symbol, n in self._places.items()}
        self._arguments, self._results = list(arguments_of(graph, hints)), Results(graph, hints)
        self._plans = list(self._plans_for(graph, examples, options.pop("freezing", None)))
        self._options = options
        self._variants: dict[object, Variant] = {}
        self._failed: set[int] = set()
        self._switches: list[Any] = [x for x in graph.graph.nodes if x.target in _SWITCHES]

    def _plans_for(
        self, graph: GraphModule, examples: Sequence[Any], freezing: bool | None
    ) -> Iterator[Plan]:
        """Yields the plans for compiling the graph, the most general first.

        If one fails to compile or does not take a call's arguments, the next is tried.
        """

        def places(*kinds: Kind) -> list[int]:
            return [n for n, argument in enumerate(self._arguments) if argument.kind in kinds]

        if freezing is None:  # nobody trains integers, and their kernels need them packed
            dtypes = {examples[n].dtype for n in places(Kind.WEIGHT)}
            freezing = bool(places(Kind.WRAPPER) or dtypes & {torch.int8, torch.uint8})
        # A tensor that was made in inference mode does not count its changes.
        weights = [n for n in places(Kind.WEIGHT) if freezing and not examples[n].is_inference()]
        weights += places(Kind.WRAPPER)
        numbers = [], places(Kind.FLOAT), places(Kind.FLOAT, Kind.INTEGER)
        for fixed in dict.fromkeys(map(tuple, numbers)):
            yield Plan(graph, self._arguments, self._results, [*weights, *fixed], is_static=False)
        if any(argument.dynamic_axes for argument in self._arguments):
            yield Plan(graph, self._arguments, self._results, [*weights, *numbers[-1]], True)

    def run(self, *args: Any) -> list[Any]:
        for number in range(len(self._plans)):
            if number in self._failed or not self._plans[number].takes(args):
                continue
            variant = self._variant(number, args)
            if variant is not None and (values := variant.run(args)) is not None:
                for switch in self._switches:
                    switch.target(*switch.args)
                results = self._results.rebuild(args, values, self._places)
                return self._wrapped.rebuild(results, args, self._places)
        raise CompileError("The graph does not take the sizes that it was compiled for.")

    def _variant(self, number: int, args: Sequence[Any]) -> Variant | None:
        plan = self._plans[number]
        shapes = [args[n].shape for n in plan.passed] if plan.is_static else []
        key = number, *shapes, *(self._identity(n, args[n]) for n in plan.fixed)
        if (variant := self._variants.get(key)) is not None and not variant.frozen.are_stale(args):
            return variant
        with COMPILING:
            try:
                variant = Variant(plan, args, self._options)
            except CompileError:
                if number == len(self._plans) - 1:
                    raise
                self._failed.add(number)
                return None
            if variant.writes_weights:  # the model has to see those writes
                if plan.fixed == self._without_weights(plan):
                    raise CompileError(
                        "The model writes to a tensor of a subclass that wraps others.\n"
                        "Keep its state in plain tensors."
                    )
                self._plans = [replace(x, fixed=self._without_weights(x)) for x in self._plans]
                return self._variant(number, args)
            kept = [x for x in self._variants.items() if not x[1].frozen.are_orphaned]
            self._variants = dict([*kept[1 - _MOST_VARIANTS :], (key, variant)])
        return variant

    def _without_weights(self, plan: Plan) -> list[int]:
        return [n for n in plan.fixed if self._arguments[n].kind is not Kind.WEIGHT]

    def _identity(self, n: int, value: Any) -> object:
        if (kind := self._arguments[n].kind) is Kind.FLOAT:
            return repr(value.item())  # 0.0 is not -0.0, and a NaN is a NaN
        return id(value) if kind.can_be_frozen else value
