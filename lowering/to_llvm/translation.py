"""Level 3 to LLVM IR: functions and control flow here, and single instructions by a table.

Code outside the module calls a function through a frame: an array of 64-bit words, one for each
argument. `stepwell_main(frame)` is the entry for `@main`, and worker threads call kernels so too.

A probed build calls `stepwell_probe(2 * n, output)` before the n-th kernel call in `@main`, and
`stepwell_probe(2 * n + 1, output)` after it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...abi import FIXED_PARAMETERS, PARALLEL
from ...dialects import native
from ..target.cpu import Target
from ..to_loops.builder import UNROLL
from . import dots  # noqa: F401 (it adds its rule to the table)
from .instructions import I64, POINTER, RULES, Builder, llvm_type

# A probed build calls it before and after each kernel, with an event, the result and the report.
PROBE = "stepwell_probe"
# Ends the name by which worker threads call a kernel.
TASK = ".task"
# LLVM takes about a fifth of a second for so many, and a hundredth to set up.
_OPS_PER_MODULE = 1000


def translate(module: ModuleOp, target: Target, probed: bool = False) -> Iterator[ir.Module]:
    """Translates level 3 to several LLVM modules, so that LLVM can work on all cores.

    Their number depends only on the program.
    """
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    calls = kernel_calls(module)
    probes = {call: n for n, call in enumerate(calls)} if probed else {}
    # A kernel that is called directly stays with its caller, whose constants LLVM passes into it.
    first = _with_callees(
        [x for x, op in functions.items() if op.sym_visibility is None], functions
    )
    tasks = dict.fromkeys(
        x.callee.string_value() for x in calls if isinstance(x, native.ParallelOp)
    )
    parts = [first]
    for name in (x for x in tasks if x not in first):
        if sum(x.ops for x in parts[-1].values()) > _OPS_PER_MODULE:
            parts.append({})
        parts[-1] |= _with_callees([name], functions)
    for part in parts:
        result = ir.Module("stepwell", context=ir.Context())
        result.triple, defined = target.triple, [x for x in functions if x in part]
        for name in defined:
            _declare(result, functions[name])
        nested = {x for name in defined for x in part[name].tasks}
        for name in defined:
            _Function(function := result.globals[name], target, probes).define(functions[name])
            if functions[name].sym_visibility is None:
                _entry_by_frame(function, f"stepwell_{name}", target, direct=0)
            elif name in tasks or name in nested:
                task = _entry_by_frame(function, name + TASK, target, direct=2)
                task.linkage = "" if name in tasks and part is not first else "internal"
        yield result


@dataclass(frozen=True)
class _Contents:
    ops: int
    tasks: list[str]
    """The functions that a kernel hands to the worker threads itself."""


def _with_callees(
    names: Sequence[str], functions: Mapping[str, func.FuncOp]
) -> dict[str, _Contents]:
    """The named functions and their callees, except those that @main leaves to worker threads."""
    found, waiting = dict[str, _Contents](), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            ops = list(functions[name].walk())
            tasks = [x.callee.string_value() for x in ops if type(x) is native.ParallelOp]
            found[name] = _Contents(len(ops), [] if name == "main" else tasks)
            waiting += (x.callee.string_value() for x in ops if type(x) is func.CallOp)
            waiting += found[name].tasks
    return found


def main_of(module: ModuleOp) -> func.FuncOp:
    return next(x for x in module.ops if isinstance(x, func.FuncOp) and x.sym_name.data == "main")


def kernel_calls(module: ModuleOp) -> list[func.CallOp | native.ParallelOp]:
    return [op for op in main_of(module).walk() if isinstance(op, func.CallOp | native.ParallelOp)]


def _declare(module: ir.Module, op: func.FuncOp) -> None:
    inputs, outputs = (
        list(map(llvm_type, t)) for t in (op.function_type.inputs, op.function_type.outputs)
    )
    function = ir.Function(
        module, ir.FunctionType(outputs[0] if outputs else ir.VoidType(), inputs), op.sym_name.data
    )
    function.linkage = "internal"
    function.attributes.add("nounwind")
    # Arithmetic belongs in its caller's loop. Kernels stay apart, to be compiled once and named.
    function.attributes.add("noinline" if POINTER in inputs else "alwaysinline")
    if op.sym_visibility is not None:
        for argument in function.args:
            if argument.type == POINTER:  # a kernel's output never overlaps what it reads
                argument.add_attribute("noalias")


def _word(b: Builder, frame: Any, position: int) -> Any:
    return b.raw(POINTER, "getelementptr i64, {}, {}", frame, I64(position))


def _function(module: ir.Module, name: str, signature: ir.FunctionType) -> Any:
    return module.globals.get(name) or ir.Function(module, signature, name)


def _entry_by_frame(callee: Any, name: str, target: Target, direct: int) -> ir.Function:
    """A function that passes its first `direct` arguments on, and reads the rest from a frame."""
    parameters = list(callee.ftype.args)
    signature = ir.FunctionType(callee.ftype.return_type, [*parameters[:direct], POINTER])
    entry = _function(callee.module, name, signature)
    entry.attributes.add("nounwind")
    b = Builder(entry.append_basic_block(), target)
    *arguments, frame = entry.args
    arguments += [
        b.load(_word(b, frame, n), typ=type) for n, type in enumerate(parameters[direct:])
    ]
    result = b.call(callee, arguments)
    b.ret_void() if isinstance(result.type, ir.VoidType) else b.ret(result)
    return entry


def _loop_hint(module: ir.Module, hint: str) -> Any:
    """Builds a loop's metadata node, which refers to itself: llvmlite's constructors cannot."""
    node = ir.MDValue(module, [module.add_metadata([hint])], name=str(len(module.metadata)))
    node.operands = node, *node.operands
    return node


class _Function:
    def __init__(self, function: ir.Function, target: Target, probes: Mapping[Any, int]) -> None:
        self.function, self.probes = function, probes
        self.b = Builder(function.append_basic_block("entry"), target)
        self.values: dict[SSAValue, Any] = {}
        self.frame: Any = None

    def define(self, op: func.FuncOp) -> None:
        calls = [call for call in op.walk() if isinstance(call, native.ParallelOp)]
        if calls:
            self.frame = self.b.raw(
                POINTER, f"alloca [{max(len(c.arguments) for c in calls)} x i64]"
            )
        results = self._block(op.body.block, self.function.args)
        self.b.ret(results[0]) if results else self.b.ret_void()

    def _block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Emit the block's ops, and return what its terminator passes on."""
        b = self.b
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            results: Sequence[Any] = ()
            self._probe(op, operands, is_done=False)
            match op:
                case _ if rule := RULES.get(op.name):
                    type = llvm_type(op.results[0].type) if op.results else None
                    results = [rule(b, op, type, *operands)]
                case scf.YieldOp() | scf.ConditionOp() | func.ReturnOp():
                    return operands
                case scf.ForOp():
                    results = self._loop(op, *operands)
                case scf.WhileOp():
                    self._while(op)
                case scf.IfOp():
                    results = self._branch(op, operands[0])
                case native.FailIfOp():
                    with b.if_then(operands[0]):
                        b.ret(I64(op.status.value.data))
                case native.ParallelOp():
                    self._parallel(op, operands[:3], operands[3:])
                case func.CallOp():
                    results = [b.call(b.module.globals[op.callee.string_value()], operands)]
                case _:
                    raise NotImplementedError(f"{op.name} has no translation to LLVM")
            self._probe(op, operands, is_done=True)
            self.values.update(zip(op.results, results, strict=False))
        return []

    def _probe(self, op: Operation, operands: Sequence[Any], is_done: bool) -> None:
        if op in self.probes:
            output = next(x for x in reversed(operands) if x.type == POINTER)
            event = I64(2 * self.probes[op] + is_done)
            report = self.b.function.args[FIXED_PARAMETERS.index("report")]
            self.b.external(PROBE, ir.VoidType(), [event, output, report])

    def _loop(self, op: scf.ForOp, start: Any, stop: Any, step: Any, *initial: Any) -> list[Any]:
        b, name = self.b, op.body.block.args[0].name_hint or "loop"
        before = b.block
        head, body, done = (b.append_basic_block(name + part) for part in ("", ".body", ".done"))
        b.branch(head)
        b.position_at_end(head)
        position, *carried = phis = [b.phi(value.type) for value in (start, *initial)]
        b.cbranch(b.icmp_signed("<", position, stop), body, done)
        b.position_at_end(body)
        following = self._block(op.body.block, phis)
        following.insert(0, b.add(position, step))
        for phi, first, next_value in zip(phis, (start, *initial), following, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(next_value, b.block)
        latch = b.branch(head)
        if UNROLL in op.attributes:
            latch.set_metadata("llvm.loop", _loop_hint(b.module, "llvm.loop.unroll.full"))
        b.position_at_end(done)
        return carried

    def _branch(self, op: scf.IfOp, condition: Any) -> list[Any]:
        """Emits an `if`. Its `else` can only pass on values that exist already."""
        b, before = self.b, self.b.block
        with b.if_then(condition):
            taken, last = self._block(op.true_region.block, []), b.block
        phis = [b.phi(value.type) for value in taken]
        skipped = self._block(op.false_region.block, []) if phis else []
        for phi, if_true, if_false in zip(phis, taken, skipped, strict=True):
            phi.add_incoming(if_true, last)
            phi.add_incoming(if_false, before)
        return phis

    def _while(self, op: scf.WhileOp) -> None:
        b = self.b
        head, body, done = (b.append_basic_block(f"while{part}") for part in ("", ".body", ".done"))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(self._block(op.before_region.block, [])[0], body, done)
        b.position_at_end(body)
        self._block(op.after_region.block, [])
        b.branch(head)
        b.position_at_end(done)

    def _parallel(
        self, op: native.ParallelOp, split: Sequence[Any], arguments: Sequence[Any]
    ) -> None:
        b, kernel = self.b, op.callee.string_value()
        task = _function(
            b.module, kernel + TASK, ir.FunctionType(ir.VoidType(), [I64, I64, POINTER])
        )
        for position, argument in enumerate(arguments):
            b.store(argument, _word(b, self.frame, position))
        b.external(PARALLEL, ir.VoidType(), [task, self.frame, *split])
