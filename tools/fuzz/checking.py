"""The checking mode: a second build, whose kernels fault as soon as they leave a buffer.

Each kernel works on copies of its tensors and on scratch that lie against a guard page, and may
only read its inputs. Its tasks are split for 3 or 32 threads, and run in random chunks and order.
The arena, the outputs and the scratch start as NaN. The copies go back to their places, so the
memory plan is tested too.
"""

import ctypes
import mmap
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any
from unittest.mock import patch

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects import arith, func, memref
from xdsl.dialects.builtin import IndexType, ModuleOp, StringAttr, i8
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, result_def, var_operand_def
from xdsl.rewriter import InsertPoint, Rewriter

import stepwell
from stepwell.abi import FIXED_WORDS, PARALLEL
from stepwell.compiler.assembly import compiled_modules
from stepwell.compiler.translation import Translation
from stepwell.dialects import native
from stepwell.lowering.to_llvm import translation as to_llvm
from stepwell.lowering.to_llvm.instructions import RULES
from stepwell.runtime.call.workspace import ENTRY_WORDS
from stepwell.runtime.function import Function
from stepwell.runtime.memory import address_of
from stepwell.runtime.program import Program, Variant
from stepwell.uint4 import as_stored

NAN_BYTE = 0xFF  # in every float type
GUARD_BYTES = 1 << 20
WHOLE = -1
_NO_ACCESS = 0
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Violation(Exception):
    """Of a kind that no guard page can catch."""


def compile_and_check(model: Any, args: Any, **options: Any) -> tuple[Any, "Checked", "Checked"]:
    """The usual function, one with buffers against their upper guards, and one the lower."""
    run_passes, seen = Translation.run_passes, list[tuple[ModuleOp, dict[str, int]]]()

    def keep_last_stage(it: Translation, *args: Any, **kwargs: Any) -> None:
        """To parse it from its text would take a third as long again."""
        run_passes(it, *args, **kwargs)
        weights = it.compilation.weights.items()
        seen.append((it.module, {key: as_stored(x).nbytes for key, x in weights}))

    with patch.object(Translation, "run_passes", keep_last_stage):
        compiled = stepwell.compile(model, args, cache=False, **options)
    variants: list[Variant] = []
    for n, (module, weight_bytes) in enumerate(seen):
        guard_buffers(module, weight_bytes)
        code = [x.object_file for x in compiled_modules(module, compiled._record.target)]
        own = compiled._program.variant(n)
        variants.append(Variant(own.signature, [replace(own.build, code=code)]))
    program = replace(compiled._program, builds=variants[0].builds, variants=variants[1:])
    return compiled, Checked(program, at_end=True), Checked(program, at_end=False)


@irdl_op_definition
class HookOp(IRDLOperation):
    """Calls the method of `Checked` that has this name."""

    name = "checking.hook"

    method = prop_def(StringAttr)
    inputs = var_operand_def()
    result = result_def()


RULES[HookOp.name] = lambda b, op, type, *operands: b.external(op.method.data, type, operands)


def guard_buffers(module: ModuleOp, weight_bytes: Mapping[str, int]) -> None:
    def number(value: int) -> SSAValue:
        return b.insert(arith.ConstantOp.from_int_and_width(value, IndexType())).result

    def hook(method: str, result: Attribute, *operands: SSAValue) -> SSAValue:
        properties = {"method": StringAttr(method)}
        op = HookOp.create(operands=operands, result_types=[result], properties=properties)
        return b.insert(op).result

    def bytes_of(buffer: Any) -> SSAValue:
        if isinstance(view := buffer.owner, memref.ViewOp):
            each = number(buffer.type.element_type.size)
            return b.insert(arith.MuliOp(view.sizes[0], each)).result
        is_stored = isinstance(view, native.WeightOp)
        return number(weight_bytes[view.key.data] if is_stored else WHOLE)

    for call in to_llvm.kernel_calls(module):
        b = Builder(InsertPoint.before(call))
        buffers = [(n, x) for n, x in enumerate(call.operands) if x.type != IndexType()]
        for position, buffer in buffers:
            is_output = number(int(position == buffers[-1][0]))
            call.operands[position] = hook("lend", buffer.type, buffer, bytes_of(buffer), is_output)
        if isinstance(call, func.CallOp) and not call.results:
            _, tasks, *arguments = call.arguments
            small, split = call, [tasks, number(1), number(1)]
            call = native.ParallelOp(small.callee.string_value(), split, arguments)
            Rewriter.replace_op(small, call)
        b = Builder(InsertPoint.after(call))
        hook("take_back", i8)
    for scratch in [op for op in module.walk() if isinstance(op, memref.AllocaOp)]:
        type: Any = scratch.memref.type
        if type.element_type != IndexType() or type.element_count() > 1:  # not a loop's counter
            b = Builder(InsertPoint.before(scratch))
            size = type.element_count() * getattr(type.element_type, "size", 8)
            Rewriter.replace_op(scratch, [], [hook("scratch", type, number(size))])


class _Guarded:
    """`size` bytes of NaN between two guards. The rest of their pages has to stay NaN."""

    def __init__(self, size: int, at_end: bool) -> None:
        self.size, self.room = size, size + -size % mmap.PAGESIZE
        self.pages = np.frombuffer(mmap.mmap(-1, self.room + 2 * GUARD_BYTES), np.uint8)
        self.inside = self.pages[GUARD_BYTES : GUARD_BYTES + self.room]
        self.inside[:] = NAN_BYTE
        self.slack = self.inside[: self.room - size] if at_end else self.inside[size:]
        self.start = address_of(self.pages) + GUARD_BYTES
        self.address = self.start + at_end * (self.room - size)
        _protect(self.start - GUARD_BYTES, GUARD_BYTES, _NO_ACCESS)
        _protect(self.start + self.room, GUARD_BYTES, _NO_ACCESS)

    def forbid_writing(self) -> None:
        _protect(self.start, self.room, mmap.PROT_READ)


class Checked(Function):
    """A fault ends the process, so call it in one that can be spared."""

    def __init__(self, program: Program, at_end: bool) -> None:
        self._at_end, self._random = at_end, random.Random(0)
        self._lent: list[tuple[_Guarded, int | None, bool]] = []
        self._blocks: dict[int, int] = {}
        self._tensor_bytes: list[int] = []
        self._violations: list[str] = []
        self._hooks = {
            "lend": _callback(self._lend, 3),
            "scratch": _callback(self._scratch, 1),
            "take_back": _callback(self._take_back, 0),
            PARALLEL: _callback(self._in_pieces, 5),
        }
        addresses = {n: ctypes.cast(f, ctypes.c_void_p).value or 0 for n, f in self._hooks.items()}
        super().__init__(program, 3 if at_end else 32, addresses)

    def _variant(self, n: int) -> "Checked":
        return Checked(self._program.variant(n), self._at_end)

    def _take_own_state(self) -> None:
        """It keeps its variants themselves, which their hooks are bound to."""
        variants = self._variants
        super()._take_own_state()
        self._variants = variants
        for function in (self, *variants):
            function._use_state(self._state, self._turn, self._seeds)
            function._enter_unchecked, function._enter = function._enter, function._enter_checked

    def __call__(self, /, *args: Any) -> Any:
        outputs = self._lay_out(tuple(tuple(x.shape) for x in args)).outputs
        self._tensor_bytes = [
            *(x.nbytes for x in args),
            *(prod(s) * t.itemsize for s, t in outputs),
        ]
        return super().__call__(*args)

    def _enter_checked(self, call: int) -> int:
        count = len(self._tensor_bytes)
        words = (ctypes.c_int64 * (FIXED_WORDS + count)).from_address(call + 8 * ENTRY_WORDS)
        _, weights, state, arena, capacity, report = words[:FIXED_WORDS]
        tensors = list(zip(words[FIXED_WORDS:], self._tensor_bytes, strict=True))
        for address, size in [(arena, capacity), *tensors[len(self._signature.inputs) :]]:
            ctypes.memset(address, NAN_BYTE, size)
        stored = [(weights, self._program.weights.nbytes), (state, self._state.nbytes)]
        self._blocks = dict([*stored, (arena, capacity), (report, 3 * 8), *tensors])
        status = self._enter_unchecked(call)
        if self._violations:
            raise Violation(self._violations[0])
        return status

    def _lend(self, address: int, size: int, is_output: int) -> int:
        size = self._blocks[address] if size == WHOLE else size
        copy = _Guarded(size, self._at_end)
        if not size:
            self._lent.append((copy, None, False))
            return copy.address
        if not any(at <= address <= at + room - size for at, room in self._blocks.items()):
            self._violations.append("a tensor lies outside its block")
            self._lent.append((copy, None, False))
            return copy.address
        ctypes.memmove(copy.address, address, size)
        if not is_output:
            copy.forbid_writing()
        elif any(at and at - size < address < at + other.size for other, at, _ in self._lent):
            self._violations.append("a kernel's output overlaps what it reads")
        self._lent.append((copy, address, bool(is_output)))
        return copy.address

    def _scratch(self, size: int) -> int:
        self._lent.append((scratch := _Guarded(size, self._at_end), None, False))
        return scratch.address

    def _take_back(self) -> int:
        for copy, address, is_output in self._lent:
            if (copy.slack != NAN_BYTE).any():
                self._violations.append("a kernel writes beside a buffer")
            if address and is_output:
                ctypes.memmove(address, copy.address, copy.size)
        self._lent.clear()
        return 0

    def _in_pieces(self, kernel: int, frame: int, tasks: int, grain: int, threads: int) -> int:
        cuts = {0, tasks, *(self._random.randint(0, tasks) for _ in range(3))}
        pieces = list(pairwise(sorted(cuts))) or [(0, 0)]
        for begin, end in self._random.sample(pieces, len(pieces)):
            _words(3)(kernel)(begin, end, frame)
        return 0


def _words(count: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)


def _callback(method: Callable[..., int], count: int) -> Any:
    return _words(count)(method)
