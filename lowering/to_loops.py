"""lower-to-loops: each distinct kernel becomes a function, and the graph becomes their caller.

The module gets two public functions, whose parameters runtime/function.py supplies:

    @measure(%results, sizes...)  writes the arena's bytes, each requirement, each output's extents
    @main(%threads, %weights, %arena, %fault, inputs..., outputs..., sizes...) -> status
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, i1, i8, i64
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.passes import ModulePass

from ..dialects import graph, native
from ..dialects.index import at_most, ceil_div, maximum
from ..dialects.kernel import AttendOp, CheckOp, ContractOp, KernelOp, MapOp
from ..dialects.tensor import shape_of, type_of
from .compilation import Compilation
from .loop_builder import INDEX, LoopBuilder, Tasks, buffer_type
from .plan_memory import CACHE_LINE
from .schedules.attention import schedule_attention
from .schedules.body import KernelFunction
from .schedules.check import schedule_check
from .schedules.contraction import schedule_contraction
from .schedules.rows import schedule_rows
from .target import Target

# Handing work to another core costs some hundreds of cycles, so it is dealt out in larger lots.
GRAIN_CYCLES = 8000
# The module attribute that holds the message for each requirement that @measure writes.
REQUIREMENTS = "requirements"


class LowerToLoops(ModulePass):
    name = "lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        model = graph.FuncOp.of(op)
        requirements = {
            r.slack: r for r in model.block.ops if isinstance(r, graph.RequireOp)
        }.values()
        main = _Main(model, Compilation.of(ctx).target)
        functions = [_measure(model, list(requirements)), main.build(), *main.kernel_functions()]
        op.attributes[REQUIREMENTS] = ArrayAttr[StringAttr]([r.message for r in requirements])
        op.body.block.erase_op(model)
        op.body.block.add_ops(functions)


def _begin(model: graph.FuncOp, parameters: Sequence[tuple[str | None, Attribute]]) -> LoopBuilder:
    b = LoopBuilder(Block(arg_types=[type for _, type in parameters]))
    for argument, (name, _) in zip(b.entry.args, parameters, strict=True):
        argument.name_hint = name
    for size in model.sizes.data:
        b.size_argument(size.name)
    return b


def _end(
    b: LoopBuilder, name: str, results: Sequence[SSAValue], private: bool = False
) -> func.FuncOp:
    b.emit(func.ReturnOp(*results))
    type = b.entry.arg_types, [result.type for result in results]
    return func.FuncOp(name, type, Region(b.entry), "private" if private else None)


def _buffer(tensor: SSAValue) -> Attribute:
    return buffer_type(type_of(tensor).dtype.stored)


def _measure(model: graph.FuncOp, requirements: Sequence[graph.RequireOp]) -> func.FuncOp:
    assert model.arena is not None, "plan-memory runs first"
    b = _begin(model, [("results", buffer_type(INDEX))])
    slacks = [requirement.slack.data[0] for requirement in requirements]
    extents = [extent for value in model.terminator.values for extent in shape_of(value)]
    for position, expr in enumerate([*model.arena.data, *slacks, *extents]):
        b.store(b.index(expr), b.entry.args[0], position)
    return _end(b, "measure", [])


@dataclass(frozen=True)
class _Scheduled:
    function: func.FuncOp
    tasks: Tasks | None


class _Main:
    def __init__(self, model: graph.FuncOp, target: Target) -> None:
        self.model, self.target = model, target
        memory = [
            ("weights", buffer_type(i8)),
            ("arena", buffer_type(i8)),
            ("fault", buffer_type(i64)),
        ]
        tensors = [*model.block.args, *model.terminator.values]
        self.b = _begin(
            model, [("threads", INDEX), *memory, *((t.name_hint, _buffer(t)) for t in tensors)]
        )
        self.threads, self.weights, self.arena, self.fault, *rest = self.b.entry.args
        self.buffers: dict[SSAValue, SSAValue] = dict(zip(tensors, rest, strict=False))
        self.sizes = rest[len(tensors) :]
        self.scheduled: dict[Hashable, _Scheduled] = {}
        self.weight_bytes = self.checks = 0

    def kernel_functions(self) -> list[func.FuncOp]:
        return [scheduled.function for scheduled in self.scheduled.values()]

    def build(self) -> func.FuncOp:
        for op in self.model.block.ops:
            match op:
                case graph.WeightOp():
                    self._place_weight(op)
                case MapOp():
                    self._place_result(op)
                    if op.result.type.elements != 0:
                        self._run(op)
                case CheckOp():
                    self._check(op)
        return _end(self.b, "main", [self.b.constant(0, i64)])

    def _place_weight(self, op: graph.WeightOp) -> None:
        view = native.WeightOp(op.key.data, self.weights, self.weight_bytes, _buffer(op.result))
        self._name(op.result, self.b.emit(view).result)
        size = op.result.type.elements * op.result.type.dtype.numpy.itemsize
        self.weight_bytes += (ceil_div(size, CACHE_LINE).constant or 0) * CACHE_LINE

    def _place_result(self, op: MapOp) -> None:
        assert op.home is not None
        if op.home.data.space == "arena":
            b, type = self.b, buffer_type(op.result.type.dtype.stored)
            offset, elements = b.index(op.home.data.position), b.index(op.result.type.elements)
            self._name(
                op.result, b.emit(memref.ViewOp(self.arena, offset, [elements], type)).result
            )

    def _name(self, tensor: SSAValue, buffer: SSAValue) -> None:
        buffer.name_hint, self.buffers[tensor] = tensor.name_hint, buffer

    def _arguments(self, kernel: KernelOp, output: SSAValue) -> list[SSAValue]:
        return [*(self.buffers[tensor] for tensor in kernel.inputs()), output, *self.sizes]

    def _run(self, kernel: MapOp) -> None:
        b, scheduled = self.b, self._schedule(kernel)
        tasks = scheduled.tasks
        assert tasks is not None
        name, arguments = (
            scheduled.function.sym_name.data,
            self._arguments(kernel, self.buffers[kernel.result]),
        )
        grain = ceil_div(GRAIN_CYCLES, maximum(tasks.cycles, 1))
        if at_most(tasks.count, grain):
            call = func.CallOp(name, [b.index(0), b.index(tasks.count), *arguments], [])
        else:
            call = native.ParallelOp(
                name, [b.index(tasks.count), b.index(grain), self.threads], arguments
            )
        b.emit(call).location = kernel.location

    def _check(self, check: CheckOp) -> None:
        self.checks += 1
        name = self._schedule(check).function.sym_name
        (failed,) = self.b.emit(func.CallOp(name, self._arguments(check, self.fault), [i1])).res
        self.b.emit(native.FailIfOp(failed, self.checks, check.message.data))

    def _schedule(self, kernel: KernelOp) -> _Scheduled:
        """Equal kernels share a function, so twelve equal layers cost what one does."""
        key = _fingerprint(kernel)
        if key not in self.scheduled:
            self.scheduled[key] = _schedule(self.model, kernel, self.target, len(self.scheduled))
        return self.scheduled[key]


def _schedule(model: graph.FuncOp, kernel: KernelOp, target: Target, number: int) -> _Scheduled:
    inputs = kernel.inputs()
    parameters = [("in", _buffer(tensor)) for tensor in inputs]
    if isinstance(kernel, MapOp):
        b = _begin(
            model, [("begin", INDEX), ("end", INDEX), *parameters, ("out", _buffer(kernel.result))]
        )
    else:
        b = _begin(model, [*parameters, ("fault", buffer_type(i64))])
    *buffers, output = (argument for argument in b.entry.args if argument.type != INDEX)
    f = KernelFunction(kernel, b, dict(zip(inputs, buffers, strict=True)), output, target)

    results: list[SSAValue] = []
    match kernel:
        case CheckOp():
            kind, results = "check", [schedule_check(f, kernel)]
        case MapOp(product=ContractOp() as contract):
            kind = "matmul"
            schedule_contraction(f, kernel, contract)
        case MapOp(product=AttendOp() as attend):
            kind = "attention"
            schedule_attention(f, kernel, attend)
        case _:
            assert isinstance(kernel, MapOp)
            kind = "reduce" if kernel.reductions else "map"
            schedule_rows(f, kernel)
    function = _end(b, f"{kind}_{number}", results, private=True)
    function.location = kernel.location
    return _Scheduled(function, b.task_split)


def _fingerprint(kernel: KernelOp) -> Hashable:
    """Equal for kernels that differ only in which tensors they read and write."""
    inputs = kernel.inputs()
    numbers: dict[SSAValue, int] = {tensor: number for number, tensor in enumerate(inputs)}
    parts: list[Hashable] = [tensor.type for tensor in inputs]
    for op in kernel.walk():
        properties = tuple(
            item for item in op.properties.items() if item[0] not in ("home", "message")
        )
        parts.append((op.name, tuple(numbers[x] for x in op.operands), properties, op.result_types))
        for value in (*op.results, *(x for region in op.regions for x in region.block.args)):
            numbers[value] = len(numbers)
    return tuple(parts)
