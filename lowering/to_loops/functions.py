"""Turns kernels into functions, each by the schedule for its kind.

@matmul_3(%begin, %end, inputs..., %out, sizes...)   runs the tasks from begin below end
@check_0(inputs..., %report, sizes...) -> i1         says whether it fails
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from ...dialects.index import Expr, size
from ...dialects.kernel import (
    AttentionOp,
    BandsOp,
    CheckOp,
    ContractOp,
    DotOp,
    KernelOp,
    MapOp,
    ScanOp,
    ScatterOp,
    SortOp,
    TensorOp,
)
from ...dialects.syntax import ExprsAttr
from ...dialects.tensor import shape_of
from ..kernel.axes import is_depthwise
from ..target.cpu import Target
from .builder import INDEX, MOST_TERMS, THREADS, LoopBuilder, Tasks, buffer_for, buffer_type
from .schedules.attention import schedule_attention
from .schedules.bands import schedule_bands
from .schedules.body import KernelFunction
from .schedules.check import schedule_check
from .schedules.contraction import schedule_contraction
from .schedules.decode_attention import may_decode
from .schedules.depthwise import schedule_depthwise
from .schedules.dot import schedule_dot
from .schedules.rows import schedule_rows
from .schedules.sequential import schedule_scan, schedule_scatter
from .schedules.sort import schedule_sort
from .schedules.winograd import schedule_winograd


@dataclass(frozen=True)
class Scheduled:
    function: func.FuncOp
    tasks: Tasks | None
    sizes: Sequence[Expr]
    """Its last parameters."""
    helpers: Sequence[func.FuncOp]

    @property
    def functions(self) -> list[func.FuncOp]:
        return [self.function, *self.helpers]


class KernelFunctions:
    """Equal kernels share a function, so twelve equal layers cost what one does."""

    def __init__(self, sizes: Sequence[str], target: Target) -> None:
        self._sizes, self._target = sizes, target
        self._scheduled: dict[Hashable, Scheduled] = {}

    def all(self) -> list[func.FuncOp]:
        return [f for scheduled in self._scheduled.values() for f in scheduled.functions]

    def of(self, kernel: KernelOp) -> Scheduled:
        key = _fingerprint(kernel)
        if key not in self._scheduled:
            self._scheduled[key] = self._schedule(kernel)
        return self._scheduled[key]

    def _schedule(self, kernel: KernelOp) -> Scheduled:
        inputs = kernel.inputs()
        parameters = [("in", buffer_for(tensor)) for tensor in inputs]
        if isinstance(kernel, TensorOp):
            parameters = [("begin", INDEX), ("end", INDEX), *parameters]
            parameters.append(("out", buffer_for(kernel.result)))
        else:
            parameters.append(("report", buffer_type(i64)))
        # With many sizes, a kernel gets only what it reads. One with a helper passes all on.
        gets_all = len(self._sizes) <= MOST_TERMS or may_decode(kernel)
        given, on_request = (self._sizes, ()) if gets_all else ((), set(self._sizes))
        sizes = [*given, *_data_sizes(kernel), *[THREADS] * may_decode(kernel)]
        b = LoopBuilder(parameters, sizes, on_request)
        b.location = kernel.location
        *buffers, output = (argument for argument in b.entry.args if argument.type != INDEX)
        named, number = dict(zip(inputs, buffers, strict=True)), len(self._scheduled)
        f = KernelFunction(kernel, b, named, output, self._target, number=number)

        if isinstance(kernel, CheckOp):
            kind, results = "check", [schedule_check(f, kernel)]
        else:
            kind, results = _run_schedule(f), []
        function = b.function(f"{kind}_{number}", results, private=True)
        return Scheduled(function, b.task_split, [*map(size, sizes), *b.requested], f.helpers)


def _run_schedule(f: KernelFunction) -> str:
    """Returns the kind of kernel, which names its function."""
    product = f.kernel.product
    if isinstance(product, ContractOp | DotOp):
        assert product.packed, "pack-operands runs first"
    match f.kernel, product:
        case ScanOp() as scan, _:
            schedule_scan(f, scan)
            return "scan"
        case SortOp() as sort, _:
            schedule_sort(f, sort)
            return "sort"
        case ScatterOp() as scatter, _ if scatter.mode.data != "distinct":
            schedule_scatter(f, scatter)
            return "scatter"
        case BandsOp() as bands, _:
            schedule_bands(f, bands, _run_schedule)
            return "bands"
        case MapOp() as kernel, AttentionOp() as attention:
            schedule_attention(f, kernel, attention)
            return "attention"
        case _, ContractOp() as contract if contract.tiled:
            schedule_winograd(f, contract)
            return "winograd"
        case kernel, ContractOp() as contract if is_depthwise(kernel):
            schedule_depthwise(f, contract)
            return "depthwise"
        case _, ContractOp() as contract:
            schedule_contraction(f, contract)
            return "convolution" if contract.is_convolution else "matmul"
        case _, DotOp() as dot:
            schedule_dot(f, dot)
            return "dot"
        case kernel, _:
            schedule_rows(f, kernel)
            return "reduce" if kernel.reductions else "map"


def _data_sizes(kernel: KernelOp) -> list[str]:
    exprs = [
        extent for tensor in (*kernel.inputs(), *kernel.results) for extent in shape_of(tensor)
    ]
    for attribute in (attribute for op in kernel.walk() for attribute in op.properties.values()):
        exprs += attribute.data if isinstance(attribute, ExprsAttr) else ()
    return sorted(
        {variable.name for x in exprs for variable in x.variables if variable.is_data_dependent}
    )


def _fingerprint(kernel: KernelOp) -> Hashable:
    """Equal for kernels that differ only in which tensors they read and write."""
    inputs = kernel.inputs()
    numbers: dict[SSAValue, int] = {tensor: number for number, tensor in enumerate(inputs)}
    parts: list[Hashable] = [tensor.type for tensor in inputs]
    for op in kernel.walk():
        properties = [
            item for item in op.properties.items() if item[0] not in ("allocation", "message")
        ]
        operands = [numbers[operand] for operand in op.operands if op is not kernel]
        parts.append((op.name, *operands, *properties, *op.result_types))
        for value in (*op.results, *(x for region in op.regions for x in region.block.args)):
            numbers[value] = len(numbers)
    return tuple(parts)
