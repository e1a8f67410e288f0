"""`stepwell.compile`: checks the options, runs the pipeline and loads the result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, ModuleOp

from ..dialects import native
from ..errors import CompileError
from ..lowering import machine_code, to_llvm
from ..lowering import target as targets
from ..lowering.compilation import Compilation, Remark, Weights
from ..lowering.to_loops import FOUND_SIZES, REQUIREMENTS
from ..runtime.faults import Fault
from ..runtime.function import Function, Program
from ..runtime.memory import allocate
from ..runtime.signature import Signature
from .frontend.entry import import_model
from .pipeline import PIPELINE, Step
from .stages import Recorder


class CompiledFunction(Function):
    """Call it like the model. `stages` and `remarks` tell what the compiler did."""

    def __init__(
        self,
        program: Program,
        threads: int | None,
        stages: Mapping[str, str],
        remarks: Sequence[Remark],
    ) -> None:
        super().__init__(program, threads)
        self.stages = stages
        self.remarks = remarks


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
) -> CompiledFunction:
    """Compile a PyTorch model to a native function.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule`, an `ExportedProgram`, or the path
            of a `.pt2` file.
        args, kwargs: Example inputs. An `ExportedProgram` or a `.pt2` file brings its own.
        dynamic_shapes: As `torch.export.export` takes it. A plain string also names a dimension.
        threads: By default, the cores that this process may use.
        precision: Only "f32", which leaves the weights as they are.
        target: By default this CPU, or "x86-64-v2", "x86-64-v3", "x86-64-v4" or "aarch64".
        disable: The names of optional passes to skip.
        dump: A folder that gets one numbered file for each stage.
        cache: Allows machine code to be reused between processes. This version keeps none.

    Raises:
        CompileError: If the model or an option cannot be compiled.
    """
    _check_options(threads, precision, dump)
    steps = _enabled_steps(disable)
    compilation = Compilation(target=targets.named(target))
    possible = ["import", *(step.run.name for step in PIPELINE), "llvm", "asm"]
    recorder = Recorder(None if dump is None else Path(dump), possible)

    module, signature = import_model(model, args, kwargs, dynamic_shapes, compilation)
    module.verify()
    recorder.record_module("import", module)
    for step in steps:
        if dump is not None or step.verified:
            module.verify()
        step.run.apply(compilation, module)
        recorder.record_module(step.run.name, module)

    llvm_ir = machine_code.optimise(
        to_llvm.translate(module, compilation.target), compilation.target
    )
    recorder.record("llvm", llvm_ir)
    recorder.record("asm", partial(machine_code.assembly, llvm_ir, compilation.target))
    program = _assemble(module, llvm_ir, signature, compilation)
    return CompiledFunction(program, threads, recorder.stages, compilation.remarks)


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


def _enabled_steps(disable: Iterable[str]) -> list[Step]:
    names = (
        list(disable)
        if isinstance(disable, Iterable) and not isinstance(disable, str)
        else [disable]
    )
    optional = [step.run.name for step in PIPELINE if step.optional]
    for name in names:
        if name not in optional:
            raise CompileError(
                f"Cannot disable {name!r}. The optional passes are {', '.join(optional)}."
            )
    return [step for step in PIPELINE if step.run.name not in names]


def _assemble(
    module: ModuleOp, llvm_ir: str, signature: Signature, compilation: Compilation
) -> Program:
    def texts(name: str) -> list[str]:
        array = module.attributes[name]
        assert isinstance(array, ArrayAttr)
        return [text.data for text in array]

    failures = (op for op in module.walk() if isinstance(op, native.FailIfOp))
    return Program(
        signature,
        machine_code.object_file(llvm_ir, compilation.target),
        weights=_block(module, "weights", compilation.weights),
        state=_block(module, "state", compilation.weights),
        requirements=texts(REQUIREMENTS),
        faults=[Fault(op.cause.data, op.message.data) for op in failures],
        found_sizes=texts(FOUND_SIZES),
        missing_features=compilation.target.missing_on_host(),
    )


def _block(module: ModuleOp, name: str, weights: Weights) -> np.ndarray:
    """Copy tensors into memory of their own, where later changes to the model cannot reach."""
    offsets = {
        op.key.data: op.offset.value.data
        for op in module.walk()
        if isinstance(op, native.WeightOp) and op.block.name_hint == name
    }
    block = allocate(max((at + weights[key].nbytes for key, at in offsets.items()), default=0))
    for key, offset in offsets.items():
        array = weights.pop(key)  # so that a packed copy is freed as soon as it has moved
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block
