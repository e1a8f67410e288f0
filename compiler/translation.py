"""Takes one module through the passes and LLVM, for one target."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from ..dialects.graph import FuncOp
from ..lowering.compilation import Compilation, Weights
from ..lowering.kernel.select_schedules import forget_schedules
from ..lowering.target.cpu import Target
from ..lowering.to_llvm import machine_code
from ..runtime.call.signature import Signature
from ..runtime.program import Build
from .assembly import assemble, compiled_modules
from .frontend.comparison.in_pytorch import check_shapes
from .pipeline import Step
from .progress import Progress
from .stages.late_listings import late_listing
from .stages.listing import Listing
from .stages.recording import Recorder
from .stages.wellformed import check_module
from .user_passes import blaming_the_input


@dataclass(frozen=True)
class Translation:
    module: ModuleOp
    signature: Signature
    compilation: Compilation
    progress: Progress
    is_foreign: bool
    """Whether a user may have changed the IR, so that it needs more checks."""
    recorder: Recorder = field(default_factory=Recorder)
    reached: str = "import"
    """The stage that the module starts at."""

    def copy_for(self, target: Target) -> "Translation":
        weights, example = Weights(self.compilation.weights), self.compilation.example
        layers = self.compilation.layers
        compilation = Compilation(target=target, weights=weights, example=example, layers=layers)
        module = self.module.clone()
        forget_schedules(module, compilation)
        return replace(self, module=module, compilation=compilation, recorder=Recorder())

    def run_passes(self, steps: Iterable[Step], verify_all: bool) -> None:
        module = self.module
        module.verify()
        self.recorder.record_module("import", "the program as it comes in", module)
        for step in steps:
            is_checked = self.is_foreign and step.name == "lower-to-kernels"
            with self._stage(step.name):
                if verify_all or step.verified:
                    module.verify()
                if is_checked:
                    check_shapes(FuncOp.of(module))
                step.apply(self.compilation, module)
                if is_checked:
                    check_module(module)
            if step.makes_loops and not verify_all:
                self._record_late(step.name, step.summary)
            else:
                self.recorder.record_module(step.name, step.summary, module)

    def generate_code(self) -> Build:
        target = self.compilation.target
        with self._stage("llvm"):
            compiled = compiled_modules(self.module, target)
        bitcode, summary = [x.bitcode for x in compiled], "translate to LLVM IR and optimise"
        self.recorder.record("llvm", summary, lambda: Listing(machine_code.joined(bitcode)))
        with self._stage("asm"):
            build = assemble(self.module, [x.object_file for x in compiled], target)
        self._record_late("asm", "select instructions and allocate registers")
        return build

    def _record_late(self, name: str, summary: str) -> None:
        *_, before = self.recorder.stages.values()
        make = partial(late_listing, name, before, self.compilation.target)
        self.recorder.record(name, summary, make)

    def _stage(self, name: str) -> AbstractContextManager[None]:
        self.progress.begin(name)
        return blaming_the_input(name) if self.is_foreign else nullcontext()
