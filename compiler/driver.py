"""`stepwell.compile`: checks the options, runs the pipeline and loads the result."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.graph import FuncOp
from ..errors import CompileError
from ..lowering import machine_code, to_llvm
from ..lowering import target as targets
from ..lowering.compilation import Compilation
from ..runtime.function import Program
from ..runtime.signature import Signature
from .assembly import assemble
from .compiled import CompiledFunction
from .dump import Dump, DumpWriter
from .frontend.entry import import_model
from .frontend.in_pytorch import check_shapes
from .inspection.origin import Origin, name_of
from .inspection.record import Record
from .listing import Listing
from .pipeline import PIPELINE, Step
from .progress import Progress
from .resume import is_stage, resume
from .stages import Recorder
from .user_passes import blaming_the_input, user_steps
from .wellformed import check_module


def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    precision: str = "f32",
    target: str | None = None,
    disable: Iterable[str] = (),
    dump: str | os.PathLike[str] | None = None,
    cache: bool = True,
    passes: Iterable[ModulePass] = (),
) -> CompiledFunction:
    """Compile a PyTorch model to a native function.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule`, an `ExportedProgram`, the path
            of a `.pt2` file, or that of a `.mlir` stage in a dump folder.
        args, kwargs: Example inputs. An `ExportedProgram` or a `.pt2` file brings its own.
        dynamic_shapes: As `torch.export.export` takes it. A plain string also names a dimension.
        threads: By default, the cores that this process may use.
        precision: Only "f32", which leaves the weights as they are.
        target: By default this CPU, or "x86-64-v2", "x86-64-v3", "x86-64-v4" or "aarch64".
        disable: The names of optional passes to skip.
        dump: A folder that gets one numbered file for each stage, and the weights.
        cache: Allows machine code to be reused between processes. This version keeps none.
        passes: xDSL passes, which run on the `aten` level before Stepwell's own.

    Raises:
        CompileError: If the model or an option cannot be compiled.
    """
    _check_options(threads, precision, dump)
    own_steps = user_steps(_listed(passes))
    steps = [*own_steps, *_enabled_steps(disable)]
    compilation, recorder = Compilation(target=targets.named(target)), Recorder()
    with Progress(len(steps)) as progress:
        progress.begin("import")
        if is_stage(model):
            _check_resuming(Path(model), dynamic_shapes, dump)
            dumped, origin = Dump.beside(Path(model)), None
            compilation.target = targets.named(target := target or dumped.target)
            module, signature, steps = resume(Path(model), dumped, steps, compilation)
            progress.passes = len(steps)
        else:
            module, signature, captured = import_model(
                model, args, kwargs, dynamic_shapes, compilation
            )
            origin = Origin(model, captured.arguments, dynamic_shapes, steps, compilation.weights)
            del captured  # the exported graphs
        if dump is not None:
            recorder.on_stage = DumpWriter(Path(dump), signature, target, compilation).write
        build = _Build(module, compilation, recorder, progress, origin is None or bool(own_steps))
        build.run_passes(steps, verify_all=dump is not None)
        program = build.generate_code(signature)
    facts = recorder.stages, compilation.remarks, compilation.target
    return CompiledFunction(program, threads, Record(name_of(model), *facts, origin))


@dataclass(frozen=True)
class _Build:
    module: ModuleOp
    compilation: Compilation
    recorder: Recorder
    progress: Progress
    is_foreign: bool
    """Whether a user has had a hand in the IR, so that it needs more checks."""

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

    def generate_code(self, signature: Signature) -> Program:
        record, target = self.recorder.record, self.compilation.target
        with self._stage("llvm"):
            llvm_ir = machine_code.optimise(to_llvm.translate(self.module, target), target)
        record("llvm", "translate to LLVM IR and optimise", lambda: Listing(llvm_ir))
        with self._stage("asm"):
            program = assemble(self.module, llvm_ir, signature, self.compilation)
        summary = "select instructions and allocate registers"
        record("asm", summary, lambda: Listing(machine_code.assembly(llvm_ir, target)))
        return program

    def _stage(self, name: str) -> AbstractContextManager[None]:
        self.progress.begin(name)
        return blaming_the_input(name) if self.is_foreign else nullcontext()


def _check_options(threads: object, precision: object, dump: object) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise CompileError(
            f"threads must be a whole number from 1 up, but is {threads!r}. "
            "Leave it out to use every core that this process may."
        )
    if precision != "f32":
        raise CompileError(f'precision {precision!r} is not supported. Use "f32".')
    if not isinstance(dump, str | os.PathLike | None):
        raise CompileError(f"dump must be the path of a folder, but is {dump!r}.")


def _listed(option: object) -> list[object]:
    """One item may be given by itself."""
    if isinstance(option, Iterable) and not isinstance(option, str):
        return list(option)
    return [option]


def _enabled_steps(disable: Iterable[str]) -> list[Step]:
    names = _listed(disable)
    optional = [step.name for step in PIPELINE if step.optional]
    for name in names:
        if name not in optional:
            raise CompileError(
                f"Cannot disable {name!r}. The optional passes are {', '.join(optional)}."
            )
    return [step for step in PIPELINE if step.name not in names]


def _check_resuming(
    stage: Path, dynamic_shapes: object, dump: str | os.PathLike[str] | None
) -> None:
    if dynamic_shapes is not None:
        raise CompileError("A stage brings its own dynamic shapes. Leave dynamic_shapes out.")
    if dump is not None and Path(dump).resolve() == stage.parent.resolve():
        raise CompileError(f"A dump into {dump} would replace {stage.name}. Choose another folder.")
