"""Takes a compilation up again, at a stage that was dumped and perhaps edited since."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation

from ...abi import FIXED_WORDS
from ...dialects import graph, kernel, native
from ...dialects.index import Expr, equal, size
from ...dialects.source import sources_within
from ...dialects.tensor import DType, TensorType
from ...errors import CompileError
from ...lowering.compilation import Compilation, Remark, Weights
from ...lowering.kernel.select_schedules import forget_schedules
from ...lowering.layers import Layers, paths_to
from ...lowering.target.cpu import Target
from ...runtime.call.signature import DynamicAxis, Input, Signature
from ...runtime.call.trees import Leaf, tuple_of
from ..assembly import outputs_of
from ..pipeline import PIPELINE, STAGE_NAMES, Step
from ..user_passes import UserStep
from .dump import Dump
from .migrations import stage_in_name
from .reading import Text, read_file
from .wellformed import Malformed, check_schedules, check_weights


def is_stage(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".mlir"


def load_weights(module: ModuleOp, saved: Mapping[str, np.ndarray], weights: Weights) -> None:
    weights.saved = saved
    for op in module.walk():
        if isinstance(op, graph.StoredOp | native.WeightOp) and op.key.data not in weights:
            if op.key.data not in saved:
                raise Malformed(op, f"the dump has no weight called {op.key.data!r}")
            weights[op.key.data] = saved[op.key.data]
    check_weights(module, weights)


def resume(
    path: Path, dump: Dump, steps: Sequence[Step], compilation: Compilation
) -> tuple[ModuleOp, Signature, str, list[Step]]:
    """Reads a stage. Also gives the stage that it has reached, and the `steps` left to do."""
    text = Text(read_file(path), str(path))
    module = text.read(compilation, dump)
    with text.pointing_at_faults():
        load_weights(module, dump.weights, compilation.weights)
        signature = _signature(module, dump.signature)
        retarget(module, dump, compilation)
    reached = _reached(path, text.stage or stage_in_name(path), module, compilation)
    return module, signature, reached, _steps_left(path, module, reached, steps)


def layers_at(
    path: Path, reached: str, module: ModuleOp, dump: Dump, keep_float: Sequence[str]
) -> Layers:
    """The layers of a dumped model. A dump that does not list them gets the names in its IR."""
    layers = dump.layers
    if not layers.parts:
        named = {source.module for source in sources_within(module)}
        named |= {op.key.data for op in module.walk() if isinstance(op, graph.StoredOp)}
        layers = Layers([[x] for x in sorted({x for name in named for x in paths_to(name)})])
    layers = layers.keeping(keep_float)
    done = STAGE_NAMES[: STAGE_NAMES.index(reached) + 1]
    for step in (x for x in PIPELINE if x.precisions and x.name in done):
        if any(path.parent.glob(f"*-{step.name}.mlir")):
            if not layers.kept.keys() <= dump.layers.kept.keys():
                raise CompileError(
                    f"keep_float is obeyed by {step.name}, and {path} is past it.\n"
                    "Start from an earlier stage."
                )
            return dump.layers  # what has stayed in float is not narrowed now
    return layers


def retarget(module: ModuleOp, dump: Dump, compilation: Compilation) -> None:
    """Makes sure that a dumped stage fits the target that it is now compiled for."""
    check_fit(module, dump, compilation.target)
    if compilation.target.name != dump.cpu:
        forget_schedules(module, compilation)
    check_schedules(module, compilation.target)


def check_fit(module: ModuleOp, dump: Dump, target: Target) -> None:
    is_packed = _latest_work(module) >= STAGE_NAMES.index("pack-operands")
    if is_packed and target.vector_bytes != dump.vector_bytes:
        raise CompileError(
            f"This stage is laid out for vectors of {dump.vector_bytes} bytes.\n"
            "Compile it for a target that has those, or start from an earlier stage."
        )


def check_order(name: str, module: ModuleOp) -> None:
    """Refuses a pass on kernels that could spoil the forms which a later one has made."""
    latest, place = _latest_work(module), STAGE_NAMES.index(name)
    if STAGE_NAMES.index("lower-to-kernels") < place < latest and place <= _level(module).start:
        raise CompileError(
            f"{name} cannot run after {STAGE_NAMES[latest]}, whose work is in this IR.\n"
            "Start from an earlier stage."
        )


def _latest_work(module: ModuleOp) -> int:
    """The number of the last stage whose work shows in the ops. An edit may have added aten ops."""
    return max(STAGE_NAMES.index(_made_by(op)) for op in module.walk())


def _level(module: ModuleOp) -> range:
    """The stages that the module can be, judged by its ops."""
    first = _latest_work(module)
    if STAGE_NAMES[first] in ("select-schedules", "pack-operands"):
        first = STAGE_NAMES.index("use-winograd")  # the passes after that take their work as it is
    lasts = map(
        STAGE_NAMES.index, ("decompose-softmax", "pack-operands", "plan-memory", "expand-math")
    )
    return range(first, next(last for last in lasts if last >= first) + 1)


def _made_by(op: Operation) -> str:
    match op:
        case func.FuncOp():
            return "lower-to-loops"
        case graph.FuncOp() if op.arena is not None:
            return "plan-memory"
        case kernel.TensorOp() if op.schedule is not None:
            return "select-schedules"
        case kernel.BandsOp():
            return "fuse-bands"
        case kernel.ContractOp() if op.packed or op.tiled:
            return "pack-operands" if op.packed else "use-winograd"
        case kernel.DotOp() if op.packed:
            return "pack-operands"
        case kernel.DotOp():
            if not op.has_groups:
                return "round-to-bf16"
            return "quantise-to-int4" if op.dequantised else "quantise-to-int8"
        case kernel.KernelOp():
            return "lower-to-kernels"
        case _:
            return "import"


def _reached(path: Path, claimed: str | None, module: ModuleOp, compilation: Compilation) -> str:
    """The stage that a file claims to be, if its ops agree, and else the last that is safe."""
    level = STAGE_NAMES[(stages := _level(module)).start : stages.stop]
    if claimed is not None and claimed in level:
        return claimed
    if len(level) > 2 and stages.start > 0:  # a pass on kernels may count on those before it
        why = "the file does not say which stage of its level it is, so optional passes are skipped"
        compilation.remarks.append(Remark("import", False, why, f"{path.name}:1"))
        return "fuse-bands"
    return level[0]


def _steps_left(path: Path, module: ModuleOp, reached: str, steps: Sequence[Step]) -> list[Step]:
    """The steps after a stage, and the required ones before it, for which an edit may add work."""
    level, done = _level(module), STAGE_NAMES[: STAGE_NAMES.index(reached) + 1]
    for step in (x for x in steps if isinstance(x, UserStep)):
        if level.start > 0 and step.after in done[:-1]:
            raise CompileError(
                f"The pass {step.name} runs after {step.after}, and {path} is past it."
            )
    # A lower precision would miss the products that write-in-place has turned into scatters.
    latest = len(done) - 1 if "write-in-place" in done else _latest_work(module)
    required = [x for x in steps if x.precisions and not x.optional]
    for step in [x for x in required if STAGE_NAMES.index(x.name) < latest]:
        if not any(path.parent.glob(f"*-{step.name}.mlir")):
            raise CompileError(
                f'precision="{step.precisions[0]}" needs {step.name}, and {path} is past it.\n'
                "Start from an earlier stage."
            )
        steps = [other for other in steps if other is not step]
    if not isinstance(function := module.ops.first, graph.FuncOp):
        return list(steps[-1:])
    if function.arena is not None:
        return [x for x in steps if x.name == "select-schedules" or x.makes_loops]
    return [step for step in steps if step.name not in done or not step.optional]


def _signature(module: ModuleOp, dumped: Signature) -> Signature:
    """The signature of an edited stage, whose results may have been changed to look at others."""
    function = module.ops.first
    if not isinstance(function, graph.FuncOp):
        _check_entries(module, dumped)
        return dumped
    ours, theirs = (
        [astuple(x)[:3] for x in sizes] for sizes in (function.sizes.data, dumped.sizes)
    )
    if ours != theirs or not _takes(function, dumped.inputs):
        raise Malformed(function, "the inputs and their sizes must stay as they were dumped")
    written, inputs = {write.target for write in function.writes}, []
    for value, input in zip(function.block.args, dumped.inputs, strict=True):
        value.location = NameLoc(StringAttr(input.name), NoneAttr())
        inputs.append(replace(input, written=value in written))
    outputs, result = outputs_of(function), dumped.result
    if [x.rank for x in outputs] != [x.rank for x in dumped.outputs]:
        result = Leaf() if len(outputs) == 1 else tuple_of([Leaf()] * len(outputs))
    return replace(dumped, inputs=inputs, outputs=outputs, result=result)


def _takes(function: graph.FuncOp, inputs: Sequence[Input]) -> bool:
    required = {op.slack.data[0] for op in function.block.ops if isinstance(op, graph.RequireOp)}

    def agree(extent: Expr, axis: int | DynamicAxis) -> bool:
        given = axis if isinstance(axis, int) else size(axis.size.name) * axis.scale + axis.offset
        if (
            not isinstance(axis, int)
            and axis.size.least == axis.size.most
            and extent.constant is not None
        ):
            return extent == axis.size.least * axis.scale + axis.offset
        # An axis such as `h // 2` has a size of its own, which a requirement ties to the others.
        return extent == given or bool({equal(extent, given), equal(given, extent)} & required)

    types = [type for type in function.block.arg_types if isinstance(type, TensorType)]
    return len(types) == len(inputs) and all(
        (type.dtype.numpy, type.rank) == (input.dtype, len(input.shape))
        and all(map(agree, type.shape, input.shape))
        for type, input in zip(types, inputs, strict=True)
    )


def _check_entries(module: ModuleOp, signature: Signature) -> None:
    entries = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    if not {"main", "measure"} <= entries.keys():
        raise Malformed(module, "the loops level needs the functions @main and @measure")
    tensors = [
        DType.of(np.empty(0, x.dtype)).stored for x in (*signature.inputs, *signature.outputs)
    ]
    types = entries["main"].function_type.inputs.data[FIXED_WORDS:]
    elements = [type.element_type for type in types if isinstance(type, MemRefType)]
    if elements != tensors or len(types) != len(tensors) + len(signature.sizes):
        raise Malformed(entries["main"], "the parameters of @main must stay as they were dumped")
