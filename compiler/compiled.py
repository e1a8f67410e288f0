"""What `stepwell.compile` returns."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import Error
from ..runtime.artifact.files import check_writable, save_text
from ..runtime.call import seeds
from ..runtime.function import Function
from ..runtime.program import Program
from .c_export.export import export
from .inspect import summary
from .inspect.probes import inputs_of
from .inspect.profile import Profile
from .inspect.profiler import Profiler
from .inspect.record import Record
from .inspect.report.page import page_of
from .inspect.timings import Timings
from .inspect.verification import Verification
from .inspect.verifier import verify
from .precision.sensitivity import Sensitivity, sensitivity
from .stages.recording import Stages


class CompiledFunction(Function):
    """A compiled model, called like the original. Its methods ship it or show how it was made."""

    def __init__(self, program: Program, threads: int | None, records: Sequence[Record]) -> None:
        self._records, self._record = records, records[0]
        super().__init__(program, threads)
        self.stages = Stages(self._record.stages)
        self.remarks = self._record.remarks

    def _variant(self, n: int) -> Self:
        return type(self)(self._program.variant(n), self._threads_asked, [self._records[n]])

    @property
    def variants(self) -> list[Self]:
        """The functions for the sizes at which the model takes another path, with their stages."""
        return list(self._variants)

    def state_memory(self) -> dict[str, np.ndarray]:
        """For each tensor that the model writes, the bytes of the state from its start on."""
        offsets = {name: x.offsets[name] for x in self._records for name in x.state_names}
        return {name: self._state[at:] for name, at in offsets.items() if name != seeds.KEY}

    def export_c(self, folder: str | os.PathLike[str], name: str = "model") -> None:
        """Write `name.o`, `name.h` and `name.weights`, for a program in C or C++."""
        export(self._program, self._records, folder, name)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these arguments. The first profile builds a copy of the code."""
        variant, inputs = self._accepted(args, kwargs)
        return variant._profiler.profile(inputs, self._present_state())

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run the program after each pass, and name the first that diverges from eager PyTorch."""
        variant = self._variant_for(args, kwargs)
        return verify(variant._program, self._threads, variant._record, args, kwargs)

    def sensitivity(self, /, *args: Any, **kwargs: Any) -> Sensitivity:
        """Rank the narrowed weights by what each costs in accuracy on these arguments."""
        variant = self._variant_for(args, kwargs)
        return sensitivity(variant._program, variant._record, args, kwargs)

    def report(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write an HTML report. Its times are for these arguments, or else for the examples."""
        check_writable(path)
        timings = Timings()
        if args or kwargs:
            self.time_call(timings, args, kwargs)
        else:
            self.time_example(timings)
        save_text(path, page_of(self.summaries, timings))

    def time_call(self, timings: Timings, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Add the profile of a call to `timings`. Neither the state nor the inputs change."""
        variant, inputs = self._accepted(args, kwargs)
        timings.add(variant._record, variant._profiler, inputs, self._present_state())

    def time_example(self, timings: Timings) -> None:
        """Add the profile of the example inputs to `timings`, or else why there is none."""
        origin = self._record.origin
        try:
            if origin is None or origin.arguments is None:
                raise Error("There are no example inputs to run it on.")
            self.time_call(timings, *origin.arguments)
        except Error as error:  # the rest of a report is of use all the same
            timings.excuses |= dict.fromkeys(self._records, str(error))

    @property
    def summaries(self) -> dict[Record, summary.Summary]:
        """The record of each variant, and a summary of that variant alone, for a report."""
        return {
            record: summary.summarise(self._program.variant(n), self._threads, record)
            for n, record in enumerate(self._records)
        }

    def _variant_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """The variant that serves a call, or the first if this CPU cannot run the code to ask."""
        return self if self._program.missing_features else self._accepted(args, kwargs)[0]

    def _accepted(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Self, list[np.ndarray]]:
        """The variant that serves a call, and its inputs. Raises if the call would be refused."""
        try:
            inputs = inputs_of(self._signature, args, kwargs)
            layout = self._lay_out(tuple(array.shape for array in inputs))
        except MemoryError as error:
            raise self._out_of_memory(error, self._signature.leaves(args, kwargs)) from None
        return [self, *self._variants][layout.variant], inputs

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
