"""What `stepwell.compile` returns."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import Error
from ..runtime.files import check_writable, save_text
from ..runtime.function import Function
from ..runtime.program import Program
from .c_export.export import export
from .inspection import summary
from .inspection.probes import inputs_of
from .inspection.profile import Profile
from .inspection.profiler import Profiler
from .inspection.record import Record
from .inspection.verification import Verification
from .inspection.verifier import verify
from .report.page import page_of
from .stages import Stages


class CompiledFunction(Function):
    """Call it like the model. The rest ships it, or tells what the compiler did."""

    def __init__(self, program: Program, threads: int | None, record: Record) -> None:
        super().__init__(program, threads)
        self._record = record
        self.stages = Stages(record.stages)
        self.remarks = record.remarks

    def export_c(self, folder: str | os.PathLike[str], name: str = "model") -> None:
        """Write `name.o`, `name.h` and `name.weights`, for a program in C or C++."""
        export(self._program, self.stages["llvm"], self._record.target, folder, name)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these arguments. The first profile builds a copy of the code."""
        inputs = self._accepted(args, kwargs)
        return self._profiler.profile(inputs, self._present_state())

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run the program after each pass, and name the first that parts from eager PyTorch."""
        if not self._program.missing_features:
            self._accepted(args, kwargs)
        return verify(self._program, self._threads, self._record, args, kwargs)

    def report(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write one HTML page. Its times are for these arguments, or else for the examples."""
        check_writable(path)
        origin, profile = self._record.origin, "There are no example inputs to run it on."
        if args or kwargs:
            profile = self.profile(*args, **kwargs)
        elif origin is not None and origin.arguments is not None:
            try:
                profile = self.profile(*origin.arguments[0], **origin.arguments[1])
            except Error as error:  # the rest of the page is of use all the same
                profile = str(error)
        save_text(path, page_of(self._record, self._summary, profile))

    def _accepted(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
        """Refuses what a call would, before seconds are spent on it."""
        try:
            inputs = inputs_of(self._signature, args, kwargs)
            self._lay_out(tuple(array.shape for array in inputs))
        except MemoryError as error:
            raise self._out_of_memory(error, self._signature.leaves(args, kwargs)) from None
        return inputs

    @cached_property
    def _profiler(self) -> Profiler:
        return Profiler(self._program, self._threads, self._record)

    @property
    def _summary(self) -> summary.Summary:
        return summary.summarise(self._program, self._threads, self._record)

    def __repr__(self) -> str:
        return str(self._summary)

    def _repr_html_(self) -> str:
        return self._summary.as_html()
