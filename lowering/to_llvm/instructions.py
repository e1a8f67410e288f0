"""The table from level 3 ops without control flow to LLVM instructions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir
from xdsl.dialects import arith, builtin, memref, vector
from xdsl.ir import Attribute, Operation

from ...dialects import native
from ..target.cpu import Target

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER = ir.PointerType()


@cache
def llvm_type(type: Attribute) -> Any:
    match type:
        case builtin.IndexType():
            return I64
        case builtin.IntegerType():
            return ir.IntType(type.bitwidth)
        case builtin.Float16Type() | builtin.BFloat16Type():
            return I16  # halves are only moved and converted, and not every CPU has their type
        case builtin.Float32Type():
            return ir.FloatType()
        case builtin.Float64Type():
            return ir.DoubleType()
        case builtin.VectorType():
            return ir.VectorType(llvm_type(type.element_type), type.get_shape()[0])
        case builtin.MemRefType():
            return POINTER
    raise NotImplementedError(f"no LLVM type for {type}")


def _mangled(type: Any) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{_mangled(type.element)}"
    return "p0" if isinstance(type, ir.PointerType) else type.intrinsic_name


class _Instruction(ir.Instruction):
    """An instruction that llvmlite's builder has no method for, or none that takes vectors."""

    def __init__(self, parent: Any, type: Any, template: str, operands: Sequence[Any]) -> None:
        super().__init__(parent, type, template.split()[0], operands)
        self.template = template

    def descr(self, buf: list[str]) -> None:
        typed = (f"{operand.type} {operand.get_reference()}" for operand in self.operands)
        buf.append(self.template.format(*typed) + "\n")


class Builder(ir.IRBuilder):
    def __init__(self, block: Any, target: Target) -> None:
        super().__init__(block)
        self.target = target

    def raw(self, type: Any, template: str, *operands: Any) -> Any:
        instruction = _Instruction(self.block, type, template, operands)
        self._insert(instruction)
        return instruction

    def intrinsic(
        self,
        name: str,
        type: Any,
        operands: Sequence[Any],
        overloads: Sequence[Any] = (),
        **options: Any,
    ) -> Any:
        return self.external(
            ".".join([f"llvm.{name}", *map(_mangled, overloads or [type])]),
            type,
            operands,
            **options,
        )

    def external(self, name: str, type: Any, operands: Sequence[Any], **options: Any) -> Any:
        signature = ir.FunctionType(type, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, operands, **options)

    def address(self, buffer: Attribute, base: Any, offset: Any) -> Any:
        assert isinstance(buffer, builtin.MemRefType)
        lanes = isinstance(offset.type, ir.VectorType)
        type = ir.VectorType(POINTER, offset.type.count) if lanes else POINTER
        return self.raw(
            type, f"getelementptr {llvm_type(buffer.element_type)}, {{}}, {{}}", base, offset
        )

    def hidden(self, word: Any) -> Any:
        """An optimisation barrier: the same 64 bits, about which LLVM then knows nothing."""
        return self.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [word], side_effect=False)

    def splat(self, value: Any, type: Any) -> Any:
        if isinstance(value, ir.Constant):
            return ir.Constant(type, [value] * type.count)
        first = self.insert_element(ir.Constant(type, ir.Undefined), value, I32(0))
        return self.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, type.count), None))


# Given the builder, the op, its result's LLVM type and its operands' LLVM values.
Rule: TypeAlias = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _table(dialect: str, pairs: str, rule: Callable[..., Any]) -> None:
    for pair in pairs.split():
        ours, _, theirs = pair.partition("=")
        RULES[f"{dialect}.{ours}"] = lambda b, op, type, *x, name=theirs or ours: rule(
            b, name, type, x
        )


_table(
    "arith",
    """addf=fadd subf=fsub mulf=fmul divf=fdiv negf=fneg addi=add subi=sub muli=mul
    divsi=sdiv andi=and_ ori=or_ xori=xor shli=shl shrui=lshr shrsi=ashr select""",
    lambda b, name, type, operands: getattr(b, name)(*operands),
)
_table(
    "arith",
    "extsi=sext extui=zext trunci=trunc sitofp uitofp bitcast",
    lambda b, name, type, operands: getattr(b, name)(*operands, type),
)
_table(
    "arith",
    "maximumf=maximum minimumf=minimum maxsi=smax minsi=smin maxui=umax minui=umin",
    Builder.intrinsic,
)
_table("math", "absf=fabs copysign sqrt floor ceil trunc roundeven", Builder.intrinsic)


def _libm(b: Builder, name: str, type: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(type, ir.VectorType):
        return b.external(name + "f" * isinstance(type, ir.FloatType), type, operands)
    symbol = f"{name}.{_mangled(type)}"
    if symbol not in b.module.globals:
        function = ir.Function(b.module, ir.FunctionType(type, [type] * len(operands)), symbol)
        _define_by_lanes(Builder(function.append_basic_block(), b.target), name, type)
    return b.external(symbol, type, operands)


def _define_by_lanes(b: Builder, name: str, type: Any) -> None:
    """Fills in a function that calls the C library for each lane.

    It is cold, so that a caller which seldom needs it saves its registers only then.
    """
    b.function.linkage = "internal"
    for attribute in ("cold", "noinline", "nounwind"):
        b.function.attributes.add(attribute)
    result = b.function.args[0]
    for lane in map(I32, range(type.count)):
        scalars = [b.extract_element(operand, lane) for operand in b.function.args]
        result = b.insert_element(result, _libm(b, name, type.element, scalars), lane)
    b.ret(result)


# expand-math replaces these, unless it is asked to keep the C library.
_table(
    "math",
    """exp exp2 expm1 log log2 log10 log1p powf=pow sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf""",
    _libm,
)


@rule_for("native.libm")
def _named_libm(b: Builder, op: native.LibmOp, type: Any, *operands: Any) -> Any:
    return _libm(b, op.function.data, type, operands)


@rule_for("math.fma")
def _fma(b: Builder, op: Operation, type: Any, *operands: Any) -> Any:
    return b.intrinsic("fma" if b.target.has_fma else "fmuladd", type, operands)


@rule_for("arith.constant")
def _constant(b: Builder, op: arith.ConstantOp, type: Any) -> Any:
    assert isinstance(op.value, builtin.IntegerAttr | builtin.FloatAttr)
    if type == I16 and isinstance(op.value, builtin.FloatAttr):
        return I16(int.from_bytes(op.value.type.pack([op.value.value.data]), "little"))
    return ir.Constant(type, op.value.value.data)


def _as_float(type: Any) -> Any:
    """The LLVM float type for `type`, in which an i16 stands for float16.

    The only halves that expand-math leaves to convert are float16, where the CPU can.
    """
    if isinstance(type, ir.VectorType):
        return ir.VectorType(_as_float(type.element), type.count)
    return ir.HalfType() if type == I16 else type


@rule_for("arith.extf")
def _widen(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.fpext(b.bitcast(x, _as_float(x.type)), type)


@rule_for("arith.truncf")
def _narrow(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.bitcast(b.fptrunc(x, _as_float(type)), type)


@rule_for("arith.index_cast")
def _index_cast(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.trunc(x, type)  # no integer is wider than an index, and only an i64 becomes one


@rule_for("arith.fptosi")
def _to_integer(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    # Out of range the result is unspecified, as in PyTorch, but it must not be poison.
    return b.raw(type, "freeze {}", b.fptosi(x, type))


@rule_for("arith.divui", "arith.remui")
def _divide(b: Builder, op: Operation, type: Any, x: Any, y: Any) -> Any:
    """Emits an unsigned division or remainder, behind a barrier if the divisor is a variable.

    Otherwise LLVM would compute what follows from it again in every inner loop.
    """
    result = b.udiv(x, y) if isinstance(op, arith.DivUIOp) else b.urem(x, y)
    return b.hidden(result) if type == I64 and not isinstance(y, ir.Constant) else result


@rule_for("arith.floordivsi")
def _floor_divide(b: Builder, op: Operation, type: Any, x: Any, positive: Any) -> Any:
    negative = b.icmp_signed("<", b.srem(x, positive), ir.Constant(type, None))
    return b.sub(b.sdiv(x, positive), b.zext(negative, type))


@rule_for("arith.cmpf", "arith.cmpi")
def _compare(b: Builder, op: Any, type: Any, x: Any, y: Any) -> Any:
    name = op.scalar_op.data if isinstance(op, native.LanewiseOp) else op.name
    assert op.predicate is not None
    predicate = native.PREDICATES[name][op.predicate.value.data]
    instruction = ir.FCMPInstr if name == arith.CmpfOp.name else ir.ICMPInstr
    b._insert(result := instruction(b.block, predicate, x, y))
    return result


@rule_for("native.lanewise")
def _lanewise(b: Builder, op: native.LanewiseOp, type: Any, *operands: Any) -> Any:
    return RULES[op.scalar_op.data](b, op, type, *operands)


@rule_for("native.opaque")
def _opaque_index(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.hidden(x)


@rule_for("native.lanes")
def _lanes(b: Builder, op: Operation, type: Any) -> Any:
    return ir.Constant(type, list(range(type.count)))


@rule_for("vector.broadcast")
def _broadcast(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.splat(x, type)


@rule_for("vector.extract")
def _extract(b: Builder, op: vector.ExtractOp, type: Any, x: Any) -> Any:
    return b.extract_element(x, I32(op.static_position.get_values()[0]))


@rule_for("vector.bitcast")
def _bitcast(b: Builder, op: Operation, type: Any, x: Any) -> Any:
    return b.bitcast(x, type)


@rule_for("vector.shuffle")
def _shuffle(b: Builder, op: vector.ShuffleOp, type: Any, x: Any, y: Any) -> Any:
    lanes = list(op.mask.get_values())
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


@rule_for("vector.create_mask")
def _mask(b: Builder, op: Operation, type: Any, count: Any) -> Any:
    # 32-bit lanes match the floats that most masks are for.
    lanes = ir.VectorType(I32, type.count)
    present = b.trunc(b.intrinsic("smin", I64, [count, I64(type.count)]), I32)
    return b.icmp_signed("<", ir.Constant(lanes, list(range(type.count))), b.splat(present, lanes))


@rule_for("vector.reduction")
def _reduction(b: Builder, op: vector.ReductionOp, type: Any, x: Any) -> Any:
    kind = op.kind.data.value
    if kind in ("add", "mul") and not isinstance(type, ir.IntType):
        # `reassoc` allows a tree of sums. It promises nothing about NaN or infinity.
        operands = [ir.Constant(type, -0.0 if kind == "add" else 1.0), x]
        return b.intrinsic(f"vector.reduce.f{kind}", type, operands, [x.type], fastmath=["reassoc"])
    names = {"maximumf": "fmaximum", "minimumf": "fminimum", "maxsi": "smax", "minsi": "smin"}
    return b.intrinsic(f"vector.reduce.{names.get(kind, kind)}", type, [x], [x.type])


def _alignment(buffer: Attribute) -> int:
    """A buffer's alignment: only one element, since the caller's tensors may start anywhere."""
    assert isinstance(buffer, builtin.MemRefType)
    element = buffer.element_type
    return element.size if isinstance(element, builtin.FixedBitwidthType) else 8


@rule_for("memref.alloca")
def _alloca(b: Builder, op: memref.AllocaOp, type: Any) -> Any:
    buffer = op.memref.type
    assert op.alignment is not None
    array = ir.ArrayType(llvm_type(buffer.element_type), buffer.element_count())
    return b.raw(POINTER, f"alloca {array}, align {op.alignment.value.data}")


@rule_for("memref.view")
def _view(b: Builder, op: memref.ViewOp, type: Any, base: Any, offset: Any, size: Any) -> Any:
    return b.address(op.source.type, base, offset)


@rule_for("memref.cast", "native.words")
def _cast(b: Builder, op: Operation, type: Any, buffer: Any) -> Any:
    return buffer


@rule_for("native.weight")
def _weight(b: Builder, op: native.WeightOp, type: Any, base: Any) -> Any:
    return b.address(op.block.type, base, I64(op.offset.value.data))


@rule_for("memref.load", "vector.load")
def _load(b: Builder, op: Operation, type: Any, base: Any, offset: Any) -> Any:
    buffer = op.operands[0].type
    return b.load(b.address(buffer, base, offset), typ=type, align=_alignment(buffer))


@rule_for("memref.store", "vector.store")
def _store(b: Builder, op: Operation, type: Any, value: Any, base: Any, offset: Any) -> None:
    buffer = op.operands[1].type
    b.store(value, b.address(buffer, base, offset), align=_alignment(buffer))


def _all_lanes(type: Any) -> Any:
    return ir.Constant(ir.VectorType(I1, type.count), [1] * type.count)


def _opaque(b: Builder, mask: Any) -> Any:
    """Hides a mask from the optimiser, to work around a bug.

    LLVM 22 loads all lanes of a register whose part of a mask it finds, too late, to be 0.
    """
    bits = ir.IntType(mask.type.count)
    word = b.hidden(b.zext(b.bitcast(mask, bits), I64))
    return b.bitcast(b.trunc(word, bits), mask.type)


@rule_for("vector.maskedload", "native.gather")
def _masked_load(b: Builder, op: Operation, type: Any, base: Any, offset: Any, *rest: Any) -> Any:
    address = b.address(op.operands[0].type, base, offset)
    mask = rest[0] if rest else _all_lanes(type)
    if (
        rest
        and b.target.masks_by_vectors
        and not isinstance(op.operands[2].owner, vector.CreateMaskOp)
    ):
        mask = _opaque(b, mask)
    otherwise = rest[1] if len(rest) > 1 else ir.Constant(type, None)
    name = "masked.gather" if isinstance(op, native.GatherOp) else "masked.load"
    return b.intrinsic(name, type, [address, mask, otherwise], [type, address.type])


@rule_for("vector.maskedstore")
def _masked_store(
    b: Builder, op: Operation, type: Any, base: Any, offset: Any, mask: Any, value: Any
) -> None:
    address = b.address(op.operands[0].type, base, offset)
    b.intrinsic("masked.store", ir.VoidType(), [value, address, mask], [value.type, POINTER])


@rule_for("native.scatter")
def _scatter(
    b: Builder, op: native.ScatterOp, type: Any, value: Any, base: Any, offsets: Any, *mask: Any
) -> None:
    addresses = b.address(op.buffer.type, base, offsets)
    operands = [value, addresses, mask[0] if mask else _all_lanes(value.type)]
    b.intrinsic("masked.scatter", ir.VoidType(), operands, [value.type, addresses.type])


@rule_for("native.prefetch")
def _prefetch(b: Builder, op: native.PrefetchOp, type: Any, base: Any, offset: Any) -> None:
    read, second_level, data = I32(0), I32(2), I32(1)
    address = b.address(op.buffer.type, base, offset)
    b.intrinsic("prefetch", ir.VoidType(), [address, read, second_level, data], [POINTER])
