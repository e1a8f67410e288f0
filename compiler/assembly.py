"""Turns the last stage into what the runtime takes."""

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import BlockArgument

from ..dialects import native
from ..dialects.graph import FuncOp
from ..dialects.tensor import type_of
from ..lowering import machine_code
from ..lowering.compilation import Compilation, Weights
from ..lowering.homes import is_found
from ..lowering.to_loops import FOUND_SIZES, REQUIREMENTS
from ..runtime.faults import Fault
from ..runtime.function import Program
from ..runtime.memory import allocate
from ..runtime.signature import Output, Signature

# Their places among the parameters of @main.
_PARAMETERS = {"weights": 1, "state": 2}


def outputs_of(function: FuncOp) -> list[Output]:
    values = function.terminator.values
    return [Output(type_of(x).dtype.numpy, type_of(x).rank, is_found(x)) for x in values]


def assemble(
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
        weights=lay_out(module, "weights", compilation.weights),
        state=lay_out(module, "state", compilation.weights),
        requirements=texts(REQUIREMENTS),
        faults=[Fault(op.cause.data, op.message.data) for op in failures],
        found_sizes=texts(FOUND_SIZES),
        missing_features=compilation.target.missing_on_host(),
    )


def lay_out(module: ModuleOp, name: str, weights: Weights) -> np.ndarray:
    """Copy tensors into memory of their own, where later changes to the model cannot reach."""
    offsets = {
        op.key.data: op.offset.value.data
        for op in module.walk()
        if isinstance(op, native.WeightOp) and isinstance(op.block, BlockArgument)
        if op.block.index == _PARAMETERS[name]
    }
    block = allocate(max((at + weights[key].nbytes for key, at in offsets.items()), default=0))
    for key, offset in offsets.items():
        array = weights.pop(key)  # so that a packed copy is freed as soon as it has moved
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block
