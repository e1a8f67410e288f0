"""lower-to-loops: each distinct kernel becomes a function, and the graph becomes their caller.

The module gets two public functions, whose parameters runtime/function.py supplies:

    @measure(%results, sizes...)  writes the arena's bytes, each requirement, each output's extents
    @main(%threads, %weights, %state, %arena, %capacity, %report, inputs..., outputs..., sizes...)

If the sizes overflow, @measure asks for an arena that cannot exist.

@main returns 0, or the status of a `native.fail_if`. Its report has three words about a failure,
and then each data-dependent size. If an output's shape depends on those, it stays in the arena,
and its offset and its extents follow in the report.
"""

from collections.abc import Iterable, Sequence
from itertools import dropwhile

from xdsl.context import Context
from xdsl.dialects import arith, func, memref
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, i1, i8, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ...abi import FAULT_WORDS, FIXED_PARAMETERS, OVERFLOW
from ...dialects import graph, native
from ...dialects.index import Expr, size
from ...dialects.kernel import CheckOp, ScatterOp, TensorOp
from ...dialects.kernel.allocation import Allocation, Space
from ...dialects.tensor import shape_of, type_of
from ..compilation import Compilation
from ..kernel.memory.buffer_assignment import is_data_dependent, writers
from ..kernel.memory.planning import padded_bytes
from .builder import INDEX, Cell, LoopBuilder, buffer_for, buffer_type
from .functions import KernelFunctions
from .overflow import counts_in, unless_overflowing
from .schedules.schedule import schedule_of
from .tasks import MOST_THREADS, THREADS_NAME

# The module attribute that holds the message for each requirement that @measure writes.
REQUIREMENTS = "requirements"
# The module attribute that names the data-dependent sizes in the report.
DATA_SIZES = "data_sizes"


class LowerToLoops(ModulePass):
    name = "lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        model = graph.FuncOp.of(op)
        sizes = [size.name for size in model.sizes.data]
        requirements = (r for r in graph.ops_in(model.block) if isinstance(r, graph.RequireOp))
        messages = {r.slack.data[0]: r.message for r in requirements if r.is_known_ahead}
        kernels = KernelFunctions(sizes, Compilation.of(ctx).target)
        entries = [_measure(model, sizes, messages), _Main(model, sizes, kernels).build()]
        op.attributes[REQUIREMENTS] = ArrayAttr[StringAttr](messages.values())
        op.attributes[DATA_SIZES] = ArrayAttr[StringAttr](map(StringAttr, model.data_sizes))
        op.body.block.erase_op(model)
        op.body.block.add_ops([*entries, *kernels.all()])


def _measure(model: graph.FuncOp, sizes: Sequence[str], slacks: Iterable[Expr]) -> func.FuncOp:
    assert model.arena is not None, "plan-memory runs first"
    b = LoopBuilder([("results", buffer_type(INDEX))], sizes)
    b.location = model.location
    outputs = (value for value in model.terminator.values if not is_data_dependent(value))
    extents = [extent for value in outputs for extent in shape_of(value)]
    arena = unless_overflowing(b, model.arena.data[0], [*counts_in(model), *extents])
    b.store(arena, b.entry.args[0], 0)
    for position, expr in enumerate([*slacks, *extents], 1):
        b.store(b.index(expr), b.entry.args[0], position)
    return b.function("measure", [])


class _Main:
    def __init__(self, model: graph.FuncOp, sizes: Sequence[str], kernels: KernelFunctions) -> None:
        self.model, self.kernels, self.bounds = model, kernels, model.bounds
        tensors = [*model.block.args, *model.terminator.values]
        types = {"threads": INDEX, "capacity": INDEX, "report": buffer_type(i64)}
        parameters = [
            *((name, types.get(name, buffer_type(i8))) for name in FIXED_PARAMETERS),
            *((tensor.name_hint, buffer_for(tensor)) for tensor in tensors),
        ]
        self.b = LoopBuilder(parameters, sizes)
        self.b.location = model.location
        threads, self.weights, self.state, self.arena, *rest = self.b.entry.args
        self.capacity, self.report, *rest = rest
        self.b.define_size(THREADS_NAME, self.b.apply(arith.MinSIOp, threads, MOST_THREADS))
        inputs = len(model.block.args)
        self.buffers: dict[SSAValue, SSAValue] = dict(zip(model.block.args, rest, strict=False))
        self.allocations: dict[Space, list[SSAValue]] = {
            "input": list(rest[:inputs]),
            "output": list(rest[inputs : len(tensors)]),
            "state": [],
        }
        self.offsets: dict[str, int] = {}
        self.filled: dict[SSAValue, int] = {self.weights: 0, self.state: 0}
        self.failures, self.has_written = 0, False
        self.reported = FAULT_WORDS

    def build(self) -> func.FuncOp:
        for state in self.model.states:
            with self.b.on_behalf_of(state):
                self.allocations["state"].append(self._place_stored(state, self.state))
        self._emit(self.model.block)
        for output in filter(is_data_dependent, self.model.terminator.values):
            self._report(_allocation_of(output).position, *shape_of(output))
        return self.b.function("main", [self.b.constant(0, i64)])

    def _emit(self, block: Block) -> None:
        for op in block.ops:
            with self.b.on_behalf_of(op):
                self._emit_op(op)

    def _emit_op(self, op: Operation) -> None:
        match op:
            case graph.WeightOp():
                self._place_stored(op, self.weights)
            case graph.IfOp():
                self._branch(op)
            case graph.RepeatOp():
                self._repeat(op)
            case graph.SizeOp():
                self._size_from_data(op)
            case graph.RequireOp() if not op.is_known_ahead:
                is_broken = self.b.compare("slt", self.b.index(op.slack.data[0]), 0)
                self._fail_if(is_broken, "condition", op.message.data)
            case TensorOp():
                if _allocation_of(op.result).space in ("input", "state") and not self.has_written:
                    self._require_all_room(op)
                self._place(op.result)
                if is_run(op):
                    self._run(op)
            case CheckOp():
                self._check(op)

    def _place_stored(self, op: graph.StoredOp, block: SSAValue) -> SSAValue:
        if (key := op.key.data) not in self.offsets:
            self.offsets[key] = self.filled[block]
            self.filled[block] += padded_bytes(op.result.type).evaluate({})
        self._keep(op.result, native.WeightOp(key, block, self.offsets[key], buffer_for(op.result)))
        return self.buffers[op.result]

    def _place(self, tensor: SSAValue) -> None:
        if isinstance(tensor.owner, ScatterOp) and tensor.owner.base is not None:
            self.buffers[tensor] = self.buffers[tensor.owner.base]
        elif (allocation := _allocation_of(tensor)).space == "arena":
            if (end := self._end_of(tensor)).is_data_dependent and not self.has_written:
                self._require_room(end)
            offset, length = map(self.b.index, (allocation.position, type_of(tensor).buffer_length))
            self._keep(tensor, memref.ViewOp(self.arena, offset, [length], buffer_for(tensor)))
        else:
            self.buffers[tensor] = self.allocations[allocation.space][
                allocation.position.evaluate({})
            ]

    def _require_all_room(self, write: TensorOp) -> None:
        """Checks that all later tensors fit in the arena, as a call may not fail after a write.

        All data-dependent sizes are known by the first write.
        """
        self.has_written = True
        later = dropwhile(lambda op: op is not write, graph.ops_in(self.model.block))
        tensors = (op.result for op in later if isinstance(op, TensorOp))
        in_arena = (x for x in tensors if _allocation_of(x).space == "arena")
        for end in dict.fromkeys(map(self._end_of, in_arena)):
            if end.is_data_dependent:
                self._require_room(end)

    def _end_of(self, tensor: SSAValue) -> Expr:
        size = padded_bytes(type_of(tensor)).substitute(self.bounds)
        return _allocation_of(tensor).position + size

    def _require_room(self, end: Expr) -> None:
        """Fails the call if the arena ends before `end`. The runtime retries with a larger one."""
        b = self.b
        needed = unless_overflowing(b, end)
        b.store(b.apply(arith.IndexCastOp, needed, result=i64), self.report, 0)
        self._fail_if(b.compare("sgt", needed, self.capacity), "arena", "")

    def _size_from_data(self, op: graph.SizeOp) -> None:
        value = self.b.apply(arith.MaxSIOp, self.b.load(self.buffers[op.value], 0), 0)
        value = self.b.apply(arith.IndexCastOp, value, result=INDEX)
        if op.most is not None:
            value = self.b.apply(arith.MinSIOp, value, self.b.index(op.most))
        self.b.define_size(op.size_name.data, value)
        self._report(size(op.size_name.data))

    def _report(self, *words: Expr) -> None:
        for word in words:
            value = self.b.apply(arith.IndexCastOp, self.b.index(word), result=i64)
            self.b.store(value, self.report, self.reported)
            self.reported += 1

    def _repeat(self, op: graph.RepeatOp) -> None:
        b = self.b
        for first, *later in zip(op.initial, op.carried, op.results, strict=True):
            self.buffers |= dict.fromkeys(later, self.buffers[first])
        counter = Cell(b, "round", 0, OVERFLOW)

        def goes_on() -> SSAValue:
            if op.bound is None:
                return b.compare("ne", b.load(self.buffers[op.carried[0]], 0), 0)
            return b.compare("slt", b.index(counter.get()), b.index(op.bound.data[0]))

        with b.as_long_as(goes_on):
            b.define_size(op.size_name.data, b.index(counter.get()))
            self._emit(op.body.block)
            counter.set(counter.get() + 1)

    def _branch(self, op: graph.IfOp) -> None:
        for result in op.results:
            self._place(result)
        condition = self.b.load(self.buffers[op.condition], 0)
        for region, predicate in zip(op.regions, ("ne", "eq"), strict=True):
            with self.b.when(self.b.compare(predicate, condition, 0)):
                self._emit(region.block)

    def _keep(self, tensor: SSAValue, view: Operation) -> None:
        buffer = self.buffers[tensor] = self.b.emit(view).results[0]
        buffer.name_hint = tensor.name_hint

    def _run(self, kernel: TensorOp) -> None:
        buffers = [self.buffers[tensor] for tensor in (*kernel.inputs(), kernel.result)]
        self.kernels.of(kernel).call(self.b, buffers, schedule_of(kernel).grain)

    def _check(self, check: CheckOp) -> None:
        callee, inputs = self.kernels.of_check(check), (self.buffers[x] for x in check.inputs())
        arguments = [*inputs, self.report, *map(self.b.index, callee.sizes)]
        (failed,) = self.b.emit(func.CallOp(callee.name, arguments, [i1])).res
        self._fail_if(failed, "condition" if check.bounds is None else "index", check.message.data)

    def _fail_if(self, condition: SSAValue, cause: str, message: str) -> None:
        self.failures += 1
        self.b.emit(native.FailIfOp(condition, self.failures, cause, message))


def is_run(op: Operation) -> bool:
    """Whether @main has a call for this op of the graph."""
    return isinstance(op, CheckOp) or (isinstance(op, TensorOp) and op.result.type.elements != 0)


def _allocation_of(tensor: SSAValue) -> Allocation:
    writer = tensor.owner if isinstance(tensor.owner, TensorOp) else writers(tensor)[0]
    assert writer.allocation is not None, "plan-memory runs first"
    return writer.allocation.data
