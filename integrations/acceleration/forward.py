"""The `forward` of an accelerated module: it finds or compiles the function for each call."""

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...compiler.compiled import CompiledFunction
from ...compiler.driver import Options, compile_recipe
from ...compiler.frontend.capture.functions import FunctionModule
from ...compiler.frontend.state.copying import copy_of
from ...compiler.frontend.state.holders import is_system
from ...compiler.frontend.state.replacements import Replacement
from ...compiler.frontend.torch_compat import forward_hooks
from ...compiler.inspect.timings import Timings
from ...errors import CompileError, InputError
from ...runtime.forks import COMPILING, new_state_lock
from ..huggingface.surroundings import hide_surroundings
from .calls import form_of_call
from .changes import Sources
from .gradients import refuse_backward, refuse_training
from .openmp import pytorch_on_its_usual_threads
from .recipes import Recipes
from .state import SharedState

_checked: ContextVar[set["Compiled"] | None] = ContextVar("checked", default=None)
_timings: ContextVar[Timings | None] = ContextVar("timings", default=None)


@contextmanager
def checked_only_once() -> Iterator[None]:
    """Check each compiled function for staleness only once inside this context.

    It is for a loop of many short calls, such as `generate`, in which the model does not change.
    """
    token = _checked.set(set())
    try:
        yield
    finally:
        _checked.reset(token)


@contextmanager
def timing_calls(timings: Timings) -> Iterator[None]:
    """Add the profile of each compiled call inside this context to `timings`."""
    token = _timings.set(timings)
    try:
        yield
    finally:
        _timings.reset(token)


@dataclass(frozen=True, eq=False)
class Compiled:
    """A compiled function, with the state it shares with its module, and its staleness check."""

    function: CompiledFunction
    state: SharedState
    sources: Sources
    filled_argument: int | None

    def is_stale(self) -> bool:
        if (checked := _checked.get()) is not None and self in checked:
            return False
        is_stale = self.sources.have_changed()
        if checked is not None and not is_stale:
            checked.add(self)
        return is_stale

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (timings := _timings.get()) is not None:
            self.function.time_call(timings, args, kwargs)
        return self.function(*args, **kwargs)


class CompiledForward(Replacement):
    NAME = "forward"

    def __init__(self, module: torch.nn.Module, options: Options, hooks: frozenset[int]) -> None:
        """`hooks` has the ids of the forward hooks that the model had when it was accelerated."""
        super().__init__(module)
        self.options, self._hooks = options, hooks
        self._start_over()

    def _start_over(self) -> None:
        self._turn = new_state_lock()
        self._forget()

    def _forget(self) -> None:
        self._compiled: dict[Hashable, list[Compiled]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Drop the compiled code: a copy may be on another CPU, so it recompiles from the cache."""
        return {name: vars(self)[name] for name in ("module", "own", "options", "_hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_over()

    @property
    def functions(self) -> list[CompiledFunction]:
        """The functions compiled so far, with their stages and reports."""
        return [x.function for some in self._compiled.values() for x in some]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: n for n, name in enumerate(inspect.signature(self).parameters)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(kwargs) > 1:  # only the order of those that the signature does not name can matter
            places = self._places
            kwargs = dict(sorted(kwargs.items(), key=lambda x: places.get(x[0], len(places))))
        form = form_of_call((args, kwargs), tensors := list[Any]()), self.purpose()
        refuse_training(self.module, tensors)
        shapes = tuple(tuple(x.shape) for x in tensors)
        if not isinstance(compiled := self._find(form, shapes), Compiled):
            with self.compiling():
                compiled = self._compile(form, shapes, args, kwargs)
        result = self.run(compiled, *args, **kwargs)
        refuse_backward(result, self.module, tensors)
        if compiled.filled_argument is not None:
            (filled := [*args, *kwargs.values()][compiled.filled_argument]).clear()
            filled.update(result)
            return filled
        return result

    def purpose(self) -> Hashable:
        """Whatever decides what `wrapped` computes, besides the call's arguments."""
        return None

    def run(self, compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
        if not compiled.state:
            return compiled.call(args, kwargs)
        with self._turn, compiled.state.lent():
            return compiled.call(args, kwargs)

    def up_to_date(self, form: Hashable) -> list[Compiled]:
        """The compiled functions for calls of this form. If one is stale, all are discarded."""
        some = self._compiled.get(form, [])
        if any(x.is_stale() for x in some):
            self._forget()
            return []
        return some

    def tied(self, function: CompiledFunction, filled_argument: int | None = None) -> Compiled:
        state = SharedState(function, self.module)
        sources = Sources(self.module, state.tensors(), self.options.threads)
        return Compiled(function, state, sources, filled_argument)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Take the compile lock and reset PyTorch's modes and thread count.

        The caller's thread may be in any mode, and other threads may want the same function.
        """
        with (
            COMPILING,
            torch.inference_mode(False),
            torch.no_grad(),
            pytorch_on_its_usual_threads(),
        ):
            yield

    def eager_module(self) -> torch.nn.Module:
        """A copy of the module to compile, as it is now and with the methods of its class."""
        self._refuse_later_hooks()
        copy, modules = copy_of(self.module, shares_weights=True)
        hide_surroundings(modules)
        return copy

    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module:
        """A module that calls only `module.forward`. Its `__call__` and hooks stay uncompiled."""
        wrapper = FunctionModule(module.forward)
        wrapper.model = module
        return wrapper

    def _find(self, form: Hashable, shapes: Any) -> Compiled | InputError | None:
        """A compiled function that takes these shapes, or else the first one's error, or None."""
        refusal = None
        for compiled in self.up_to_date(form):
            try:
                compiled.function.check_shapes(shapes)
            except InputError as error:
                refusal = refusal or error
            else:
                return compiled
        return refusal

    def _compile(
        self, form: Hashable, shapes: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Compiled:
        recipes = Recipes(self.wrapped(self.eager_module()), args, kwargs)
        attempts, failure = iter(recipes), None
        while not isinstance(found := self._find(form, shapes), Compiled):
            if found is not None and not recipes.model_takes_the_call():
                raise found
            if (recipe := next(attempts, None)) is None:
                raise failure or found or CompileError("The model changes while it is compiled.")
            try:
                function = compile_recipe(recipe, self.options)
            except CompileError as error:
                failure = error
            else:
                compiled = self.tied(function, recipes.filled_argument)
                self._compiled.setdefault(form, []).append(compiled)
        return found

    def _refuse_later_hooks(self) -> None:
        """Raise if a submodule got a forward hook after `accelerate`.

        PyTorch's own hooks, as for pruning, are allowed, since they only compute.
        """
        for path, inner in self.module.named_modules():
            later = (x for number, x in forward_hooks(inner).items() if number not in self._hooks)
            if path and not all(is_system(getattr(x, "__module__", None)) for x in later):
                raise CompileError(
                    f"A hook was added to {path}, which runs inside compiled code and cannot call "
                    "it.\nRemove the hook, or use the original model. A hook that only computes "
                    "is compiled in if it is there before stepwell.accelerate."
                )
