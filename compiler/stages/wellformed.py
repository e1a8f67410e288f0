"""Checks IR that comes from a person or from their pass, for what the compiler relies on."""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import graph, kernel
from ...dialects.aten.call import AtenOp
from ...dialects.index import Expr, at_most
from ...dialects.kernel.allocation import Allocation
from ...dialects.syntax import ExprsAttr
from ...dialects.tensor import DType, TensorType
from ...lowering.kernel.axes import extent_of
from ...lowering.kernel.memory.buffer_assignment import is_data_dependent, writers
from ...lowering.kernel.memory.planning import typical_sizes
from ...lowering.kernel.select_schedules import check_schedule, scheduled_kernels
from ...lowering.target.cpu import Target
from ...lowering.to_kernel.operators import LOWERINGS
from ...lowering.to_loops.schedules.errors import ImpossibleSchedule


class Malformed(Exception):
    def __init__(self, op: Operation, why: str) -> None:
        super().__init__(why)
        self.op, self.why = op, why


def check_module(module: ModuleOp) -> None:
    for op in module.walk(region_first=True):
        try:
            op.verify(verify_nested_ops=False)
        except VerifyException as error:
            raise Malformed(op, str(error).removeprefix("Operation does not verify: ")) from error
        except Exception as error:  # a verifier met what no compiler would have built
            raise Malformed(op, f"{op.name} is malformed: {error}".removesuffix(": ")) from error
    _check_order(module, set())
    kinds = [type(op) for op in module.ops]
    if kinds != [graph.FuncOp] and set(kinds) != {func.FuncOp}:
        raise Malformed(module, "a stage holds one graph.func, or else only func.func ops")
    if kinds == [graph.FuncOp]:
        _check_graph(function := graph.FuncOp.of(module))
        if function.arena is not None:
            _check_plan(function, function.arena.data[0])


def check_weights(module: ModuleOp, weights: Mapping[str, np.ndarray]) -> None:
    for op in module.walk():
        if isinstance(op, graph.StoredOp):
            if (array := weights.get(op.key.data)) is None:
                raise Malformed(op, f"there is no weight called {op.key.data!r}")
            if (type := TensorType.of(DType.of(array), array.shape)) != op.result.type:
                raise Malformed(op, f"this weight is stored as {type.text}")


def check_schedules(module: ModuleOp, target: Target) -> None:
    for op in (x for x in scheduled_kernels(module) if x.schedule is not None):
        try:
            check_schedule(op, target)
        except ImpossibleSchedule as why:
            raise Malformed(op, str(why)) from None


def _check_order(op: Operation, defined: set[SSAValue]) -> None:
    if not defined.issuperset(op.operands):
        raise Malformed(op, "an operand is used before it is defined")
    for block in (block for region in op.regions for block in region.blocks):
        defined.update(block.args)
        for inner in block.ops:
            _check_order(inner, defined)
        defined.difference_update(block.args, *(inner.results for inner in block.ops))
    defined.update(op.results)


def _check_graph(function: graph.FuncOp) -> None:
    sizes = {size.name for size in function.sizes.data}
    for op in graph.ops_in(function.block):
        if isinstance(op, graph.SizeOp | graph.RepeatOp):
            sizes.add(op.size_name.data)
        if isinstance(op, AtenOp):
            refusal = LOWERINGS[op.name].refusal
            if refusal and (what := refusal(op)):
                raise Malformed(op, f"{op.name} with {what} is not supported")
        elif op.dialect_name() != "graph" and not isinstance(op, kernel.KernelOp):
            raise Malformed(op, f"{op.name} does not belong in the graph")
        for inner in op.walk() if isinstance(op, kernel.KernelOp) else [op]:
            _check_sizes(inner, sizes)
            if isinstance(inner, kernel.LoadOp) and not inner.padded:
                _check_corners(inner)


def _check_plan(function: graph.FuncOp, arena: Expr) -> None:
    """Checks the allocations of a planned stage for the usual mistakes of an edit by hand."""
    results, remedy = function.terminator.values, "edit a stage before plan-memory"
    sizes = typical_sizes(function)
    spaces = {"input": function.block.args, "state": [op.result for op in function.states]}
    for op in graph.ops_in(function.block):
        if isinstance(op, AtenOp) or (isinstance(op, kernel.TensorOp) and op.allocation is None):
            raise Malformed(op, f"this tensor has no allocation; {remedy}")
        if not isinstance(op, kernel.TensorOp) or op.allocation is None:
            continue
        allocation, type = op.allocation.data, op.result.type
        if allocation.space == "arena":
            end = allocation.position + type.bytes
            margins = () if end.is_data_dependent else (allocation.position, arena - end)
            fits = all(margin.evaluate(sizes) >= 0 for margin in margins)
        else:
            tensors = enumerate(spaces.get(allocation.space, results))
            fits = any(allocation.position == n and tensor.type == type for n, tensor in tensors)
        if not fits:
            raise Malformed(op, f"this tensor does not fit in {allocation}; {remedy}")
    for n, result in enumerate(results):
        allocations = {op.allocation and op.allocation.data for op in writers(result)}
        if not is_data_dependent(result) and allocations != {Allocation("output", Expr.of(n))}:
            raise Malformed(function.terminator, f"result {n} is not in output[{n}]; {remedy}")


def _check_sizes(op: Operation, declared: set[str]) -> None:
    exprs = (x for p in op.properties.values() if isinstance(p, ExprsAttr) for x in p.data)
    for variable in (variable for expr in exprs for variable in expr.variables):
        if variable.is_size and variable.name not in declared:
            raise Malformed(op, f"the size {variable} is not declared")


def _check_corners(load: kernel.LoadOp) -> None:
    """Checks that a load is in bounds at its first and its last point, where most mistakes show.

    Elsewhere it is trusted.
    """
    extents = {axis: extent_of(axis) for axis in load.axes}
    if not all(at_most(1, extent) for extent in extents.values()):
        return
    for corner in (dict.fromkeys(extents, Expr()), {x: n - 1 for x, n in extents.items()}):
        for at, extent in zip(load.index(corner), load.source_type.shape, strict=True):
            if extent != 0 and (at_most(extent, at) or at_most(at, -1)):
                raise Malformed(load, f"the index reaches {at} in an axis of {extent}")
