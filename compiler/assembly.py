"""Assembles the last stage into the machine code and the memory blocks that the runtime loads."""

from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, i64
from xdsl.ir import BlockArgument

from ..abi import CACHE_LINE, FIXED_PARAMETERS, STATE
from ..dialects import native
from ..dialects.graph import FuncOp
from ..dialects.tensor import type_of
from ..lowering.compilation import Weights, same_bits
from ..lowering.kernel.memory.buffer_assignment import is_data_dependent
from ..lowering.target.cpu import Target
from ..lowering.to_llvm import machine_code
from ..lowering.to_llvm import translation as to_llvm
from ..lowering.to_loops.lower import DATA_SIZES, REQUIREMENTS
from ..runtime.call.faults import Fault
from ..runtime.call.signature import Output
from ..runtime.cpu import Needs
from ..runtime.memory import allocate
from ..runtime.program import Build, Program
from ..runtime.threads import pool
from ..runtime.threads.quotas import usable_cores
from ..uint4 import as_stored

# Features for the system and for cryptography, in which machines with one CPU often differ.
_NEVER_USED = {
    *("aes", "pclmul", "sha", "vaes", "vpclmulqdq", "rdrnd", "rdseed", "kl", "widekl", "sgx"),
    *("clflushopt", "clwb", "clzero", "cldemote", "wbnoinvd", "invpcid", "fsgsbase", "pconfig"),
    *("xsave", "xsavec", "xsaveopt", "xsaves", "pku", "shstk", "rtm", "tsxldtrk", "serialize"),
    *("rdpid", "rdpru", "mwaitx", "waitpkg", "ptwrite", "uintr", "enqcmd", "movdiri", "movdir64b"),
}


def outputs_of(function: FuncOp) -> list[Output]:
    values = function.terminator.values
    return [Output(type_of(x).dtype.numpy, type_of(x).rank, is_data_dependent(x)) for x in values]


def compiled_modules(
    module: ModuleOp, target: Target, probed: bool = False
) -> list[machine_code.Compiled]:
    modules = to_llvm.translate(module, target, probed)
    return machine_code.compile_modules(modules, target, usable_cores())


def assemble(module: ModuleOp, code: Sequence[bytes], target: Target) -> Build:
    def texts(name: str) -> list[str]:
        array = module.attributes[name]
        assert isinstance(array, ArrayAttr)
        return [text.data for text in array]

    workers = pool.source_for(target.architecture)
    failures = (op for op in to_llvm.main_of(module).walk() if isinstance(op, native.FailIfOp))
    return Build(
        target.name,
        needs_of(target),
        code,
        machine_code.portable_object_file(workers, target),
        pool.version_of(workers),
        requirements=texts(REQUIREMENTS),
        faults=[Fault(op.cause.data, op.message.data) for op in failures],
        data_sizes=texts(DATA_SIZES),
    )


def needs_of(target: Target) -> Needs:
    implied = [] if target.cpu == "generic" else [target.cpu]
    return Needs.of(target.triple, sorted(target.features - _NEVER_USED) or implied)


class Block:
    """The memory block for the weights, or the state, of all builds and variants.

    An array that several of them lay out alike is stored once.
    """

    def __init__(self, name: str) -> None:
        self._parameter, self._end = FIXED_PARAMETERS.index(name), 0
        self._placed: dict[str, dict[int, np.ndarray]] = {}
        """The arrays in the block, by key and then by offset."""

    def take(self, module: ModuleOp, weights: Weights) -> dict[str, int]:
        """Moves a module's arrays from `weights` into this block, and returns their offsets by key.

        The first module keeps its offsets, and later ones are given new ones.
        """
        is_first = not self._placed
        ops = [
            op
            for op in to_llvm.main_of(module).walk()
            if isinstance(op, native.WeightOp) and isinstance(op.block, BlockArgument)
            if op.block.index == self._parameter
        ]
        arrays = {x: as_stored(weights.pop(x)) for x in dict.fromkeys(op.key.data for op in ops)}
        for op in ops:
            array, known = arrays[op.key.data], self._placed.setdefault(op.key.data, {})
            if not is_first:
                alike = (at for at, other in known.items() if same_bits(other, array))
                op.offset = IntegerAttr(next(alike, self._end + -self._end % CACHE_LINE), i64)
            known.setdefault(offset := op.offset.value.data, array)
            self._end = max(self._end, offset + array.nbytes)
        return {op.key.data: op.offset.value.data for op in ops}

    def offset_of(self, key: str) -> int | None:
        return next(iter(self._placed.get(key, ())), None)

    def filled(self) -> np.ndarray:
        """Copies the arrays into new memory, which later changes to the model cannot reach."""
        block = allocate(self._end)
        for key in list(self._placed):
            for at, array in self._placed.pop(key).items():  # frees each packed copy that has moved
                block[at : at + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return block


def place_as_in(
    program: Program, offsets: Mapping[str, int], module: ModuleOp, weights: Weights
) -> bool:
    """Points a module at the program's blocks, and returns whether they hold the same weights."""
    for op in (x for x in to_llvm.main_of(module).walk() if isinstance(x, native.WeightOp)):
        if (offset := offsets.get(op.key.data)) is None:
            return False
        array, op.offset = as_stored(weights[op.key.data]), IntegerAttr(offset, i64)
        is_state = isinstance(op.block, BlockArgument) and op.block.index == STATE
        held = (program.state if is_state else program.weights)[offset : offset + array.nbytes]
        if held.nbytes != array.nbytes or not same_bits(
            held.view(array.dtype).reshape(array.shape), array
        ):
            return False
    return True
