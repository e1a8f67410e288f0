"""The methods `profile` and `report` that an accelerated model gains."""

import os
from collections.abc import Sequence
from typing import Any

from ...compiler.compiled import CompiledFunction
from ...compiler.frontend.state.replacements import Replacement
from ...compiler.inspect.profile import Profile
from ...compiler.inspect.report.page import page_of
from ...compiler.inspect.timings import Timings
from ...errors import Error
from ...runtime.artifact.files import check_writable, save_text
from .forward import CompiledForward, timing_calls


def add_inspection(model: Any, forwards: Sequence[CompiledForward]) -> None:
    """Gives the model each method whose name it does not use itself."""
    for kind in (ProfileMethod, ReportMethod):
        if hasattr(model, "__dict__") and not hasattr(model, kind.NAME):
            vars(model)[kind.NAME] = kind(model, forwards)


class _Inspection(Replacement):
    def __init__(self, model: Any, forwards: Sequence[CompiledForward]) -> None:
        super().__init__(model)
        self._forwards = forwards

    def _functions(self) -> list[CompiledFunction]:
        return [function for forward in self._forwards for function in forward.functions]

    def _timed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Timings:
        """Times the compiled code in one call, or without arguments, on each function's example."""
        timings = Timings()
        if args or kwargs:
            job, *rest = args if args and callable(args[0]) else (self.module, *args)
            with timing_calls(timings):
                job(*rest, **kwargs)
        else:
            for function in self._functions():
                function.time_example(timings)
        if not timings or not self._functions():
            raise Error(
                "None of this model's code has run, so there is nothing to time.\nPass its inputs, "
                "or a method and its arguments, as in profile(model.encode, texts)."
            )
        return timings


class ProfileMethod(_Inspection):
    NAME = "profile"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Call the model, or the function that comes first, and time each kernel that it runs."""
        return self._timed(args, kwargs).total()


class ReportMethod(_Inspection):
    NAME = "report"

    def __call__(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write one HTML report on all compiled functions, with times as from `profile`."""
        check_writable(path)
        timings = self._timed(args, kwargs)
        summaries = {x: y for function in self._functions() for x, y in function.summaries.items()}
        save_text(path, page_of(summaries, timings))
