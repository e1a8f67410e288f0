"""Takes one module through the passes and LLVM, for one target."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from ..dialects.graph import FuncOp
from ..lowering import machine_code, to_llvm
from ..lowering.compilation import Compilation, Weights
from ..lowering.target import Target
from ..runtime.program import Build
from .assembly import assemble
from .frontend.comparison.in_pytorch import check_shapes
from .listing import Listing
from .pipeline import Step
from .progress import Progress
from .stages import Recorder
from .user_passes import blaming_the_input
from .wellformed import check_module


@dataclass(frozen=True)
class Translation:
    module: ModuleOp
    compilation: Compilation
    progress: Progress
    is_foreign: bool
    """Whether a user has had a hand in the IR, so that it needs more checks."""
    recorder: Recorder = field(default_factory=Recorder)

    def copy_for(self, target: Target) -> "Translation":
        weights, example = Weights(self.compilation.weights), self.compilation.example
        compilation = Compilation(target=target, weights=weights, example=example)
        return replace(
            self, module=self.module.clone(), compilation=compilation, recorder=Recorder()
        )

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
            self.recorder.record_module(step.name, step.summary, module)

    def generate_code(self) -> Build:
        record, target = self.recorder.record, self.compilation.target
        with self._stage("llvm"):
            llvm_ir = machine_code.optimise(to_llvm.translate(self.module, target), target)
        record("llvm", "translate to LLVM IR and optimise", lambda: Listing(llvm_ir))
        with self._stage("asm"):
            build = assemble(self.module, llvm_ir, target)
        summary = "select instructions and allocate registers"
        record("asm", summary, partial(assembly_of, llvm_ir, target))
        return build

    def _stage(self, name: str) -> AbstractContextManager[None]:
        self.progress.begin(name)
        return blaming_the_input(name) if self.is_foreign else nullcontext()


def assembly_of(llvm_ir: str, target: Target) -> Listing:
    return Listing(machine_code.assembly(llvm_ir, target))
