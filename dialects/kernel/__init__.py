"""Level 2: each tensor is a formula for one of its elements.

    %y = kernel.map (%i < batch, %j < 10) -> f32 {
      %dot = kernel.contract (%k < 64) {
        %a = kernel.load %x[%i, %k]
        %w = kernel.load %weight[%j, %k]
        kernel.yield %a, %w
      }
      %b = kernel.load %bias[%j]
      %sum = arith.addf %dot, %b : f32
      kernel.yield %sum
    }

A view is a map that only loads. Fusion, of every kind, replaces a load by the formula behind it.
"""

from xdsl.ir import Dialect

from .allocation import AllocationAttr
from .bands import BandsOp
from .dots import DequantiseOp, DotOp
from .indexing import IndexingOp, IndexOp, LoadOp, PositionOp
from .kernels import CheckOp, KernelOp, MapOp, TensorOp, kernel_of
from .loops import LoopOp, YieldOp
from .ordered import ScanMode, ScanOp, ScatterMode, ScatterOp, SortMode, SortOp
from .reductions import AttentionOp, Combiner, ContractOp, ProductOp, ReduceOp
from .schedule import ScheduleAttr
from .transforms import EliminateOp, EliminationMode, FourierMode, FourierOp

__all__ = [
    "AttentionOp",
    "BandsOp",
    "CheckOp",
    "Combiner",
    "ContractOp",
    "DequantiseOp",
    "DotOp",
    "EliminateOp",
    "EliminationMode",
    "FourierMode",
    "FourierOp",
    "IndexOp",
    "IndexingOp",
    "Kernel",
    "KernelOp",
    "LoadOp",
    "LoopOp",
    "MapOp",
    "PositionOp",
    "ProductOp",
    "ReduceOp",
    "ScanMode",
    "ScanOp",
    "ScatterMode",
    "ScatterOp",
    "ScheduleAttr",
    "SortMode",
    "SortOp",
    "TensorOp",
    "YieldOp",
    "kernel_of",
]

_KERNELS = MapOp, ScanOp, ScatterOp, SortOp, FourierOp, EliminateOp, BandsOp, CheckOp
_REDUCTIONS = ReduceOp, ContractOp, DotOp, AttentionOp
_IN_A_BODY = *_REDUCTIONS, LoadOp, IndexOp, PositionOp, DequantiseOp, YieldOp
Kernel = Dialect("kernel", [*_KERNELS, *_IN_A_BODY], [AllocationAttr, ScheduleAttr])
