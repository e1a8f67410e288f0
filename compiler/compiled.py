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
        origin, profile = self._record.origin, "There are no example inputs to run it on."
        shown = self
        if args or kwargs:
            shown, profile = self._accepted(args, kwargs)[0], self.profile(*args, **kwargs)
        elif origin is not None and origin.arguments is not None:
            try:
                profile = self.profile(*origin.arguments[0], **origin.arguments[1])
                shown = self._accepted(*origin.arguments)[0]
            except Error as error:  # the rest of the page is of use all the same
                profile = str(error)
        save_text(path, page_of(shown._record, shown._summary, profile))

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
