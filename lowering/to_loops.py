"""lower-to-loops: each distinct kernel becomes a function, and the graph becomes their caller.

The module gets two public functions, whose parameters runtime/function.py supplies:

    @measure(%results, sizes...)  writes the arena's bytes, each requirement, each output's extents
    @main(%threads, %weights, %state, %arena, %fault, inputs..., outputs..., sizes...) -> status
"""

from collections.abc import Iterable, Sequence

from xdsl.context import Context
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, i1, i8, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import graph, native
from ..dialects.home import Space
from ..dialects.index import Expr, at_most, ceil_div, maximum
from ..dialects.kernel import CheckOp, KernelOp, TensorOp
from ..dialects.tensor import shape_of
from .compilation import Compilation
from .homes import writers
from .kernel_functions import KernelFunctions
from .loop_builder import INDEX, LoopBuilder, buffer_for, buffer_type
from .plan_memory import padded_bytes

# Handing work to another core costs some hundreds of cycles, so it is dealt out in larger lots.
GRAIN_CYCLES = 8000
# The module attribute that holds the message for each requirement that @measure writes.
REQUIREMENTS = "requirements"


class LowerToLoops(ModulePass):
    name = "lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        model = graph.FuncOp.of(op)
        sizes = [size.name for size in model.sizes.data]
        requirements = (r for r in graph.ops_in(model.block) if isinstance(r, graph.RequireOp))
        messages = {r.slack.data[0]: r.message for r in requirements}
        kernels = KernelFunctions(sizes, Compilation.of(ctx).target)
        entries = [_measure(model, sizes, messages), _Main(model, sizes, kernels).build()]
        op.attributes[REQUIREMENTS] = ArrayAttr[StringAttr](messages.values())
        op.body.block.erase_op(model)
        op.body.block.add_ops([*entries, *kernels.all()])


def _measure(model: graph.FuncOp, sizes: Sequence[str], slacks: Iterable[Expr]) -> func.FuncOp:
    assert model.arena is not None, "plan-memory runs first"
    b = LoopBuilder([("results", buffer_type(INDEX))], sizes)
    extents = [extent for value in model.terminator.values for extent in shape_of(value)]
    for position, expr in enumerate([*model.arena.data, *slacks, *extents]):
        b.store(b.index(expr), b.entry.args[0], position)
    return b.function("measure", [])


class _Main:
    def __init__(self, model: graph.FuncOp, sizes: Sequence[str], kernels: KernelFunctions) -> None:
        self.model, self.kernels = model, kernels
        tensors = [*model.block.args, *model.terminator.values]
        parameters = [
            ("threads", INDEX),
            ("weights", buffer_type(i8)),
            ("state", buffer_type(i8)),
            ("arena", buffer_type(i8)),
            ("fault", buffer_type(i64)),
            *((tensor.name_hint, buffer_for(tensor)) for tensor in tensors),
        ]
        self.b = LoopBuilder(parameters, sizes)
        self.threads, self.weights, self.state, self.arena, self.fault, *rest = self.b.entry.args
        inputs = len(model.block.args)
        self.buffers: dict[SSAValue, SSAValue] = dict(zip(model.block.args, rest, strict=False))
        self.homes: dict[Space, list[SSAValue]] = {
            "input": list(rest[:inputs]),
            "output": list(rest[inputs : len(tensors)]),
            "state": [],
        }
        self.sizes = rest[len(tensors) :]
        self.offsets: dict[str, int] = {}
        self.filled: dict[SSAValue, int] = {self.weights: 0, self.state: 0}
        self.checks = 0

    def build(self) -> func.FuncOp:
        for state in self.model.states:
            self.homes["state"].append(self._place_stored(state, self.state))
        self._emit(self.model.block)
        return self.b.function("main", [self.b.constant(0, i64)])

    def _emit(self, block: Block) -> None:
        for op in block.ops:
            match op:
                case graph.WeightOp():
                    self._place_stored(op, self.weights)
                case graph.IfOp():
                    self._branch(op)
                case TensorOp():
                    self._place(op.result, op)
                    if op.result.type.elements != 0:
                        self._run(op)
                case CheckOp():
                    self._check(op)

    def _place_stored(self, op: graph.StoredOp, block: SSAValue) -> SSAValue:
        if (key := op.key.data) not in self.offsets:
            self.offsets[key] = self.filled[block]
            self.filled[block] += padded_bytes(op.result.type).evaluate({})
        self._keep(op.result, native.WeightOp(key, block, self.offsets[key], buffer_for(op.result)))
        return self.buffers[op.result]

    def _place(self, tensor: SSAValue, writer: TensorOp) -> None:
        assert writer.home is not None
        home = writer.home.data
        if home.space == "arena":
            offset, length = map(self.b.index, (home.position, writer.result.type.elements))
            self._keep(tensor, memref.ViewOp(self.arena, offset, [length], buffer_for(tensor)))
        else:
            self.buffers[tensor] = self.homes[home.space][home.position.evaluate({})]

    def _branch(self, op: graph.IfOp) -> None:
        for result in op.results:
            self._place(result, writers(result)[0])
        condition = self.b.load(self.buffers[op.condition], 0)
        for region, predicate in zip(op.regions, ("ne", "eq"), strict=True):
            with self.b.when(self.b.compare(predicate, condition, 0)):
                self._emit(region.block)

    def _keep(self, tensor: SSAValue, view: Operation) -> None:
        buffer = self.buffers[tensor] = self.b.emit(view).results[0]
        buffer.name_hint = tensor.name_hint

    def _arguments(self, kernel: KernelOp, output: SSAValue) -> list[SSAValue]:
        return [*(self.buffers[tensor] for tensor in kernel.inputs()), output, *self.sizes]

    def _run(self, kernel: TensorOp) -> None:
        b, scheduled = self.b, self.kernels.of(kernel)
        name, tasks = scheduled.function.sym_name.data, scheduled.tasks
        assert tasks is not None
        arguments = self._arguments(kernel, self.buffers[kernel.result])
        grain = ceil_div(GRAIN_CYCLES, maximum(tasks.cycles, 1))
        if at_most(tasks.count, grain):
            call = func.CallOp(name, [b.index(0), b.index(tasks.count), *arguments], [])
        else:
            split = b.index(tasks.count), b.index(grain), self.threads
            call = native.ParallelOp(name, split, arguments)
        b.emit(call).location = kernel.location

    def _check(self, check: CheckOp) -> None:
        self.checks += 1
        name = self.kernels.of(check).function.sym_name
        (failed,) = self.b.emit(func.CallOp(name, self._arguments(check, self.fault), [i1])).res
        self.b.emit(native.FailIfOp(failed, self.checks, check.message.data))
