"""The frame around the `aten` and `kernel` levels: the function, its weights, sizes and writes.

graph.func @main(%x: f32[batch, 64]) sizes(batch in 1 to 256) {
  %fc.weight = graph.weight "fc.weight" : f32[10, 64]
  ...
  graph.return %y
}
"""

from xdsl.ir import Dialect

from ..syntax import ExprsAttr
from ..tensor import TensorType
from .control import ControlOp, IfOp, RepeatOp, YieldOp, ops_in
from .function import FuncOp, ReturnOp, StateOp, StoredOp, WeightOp, WriteOp
from .sizes import RequireOp, SizeOp, SizeRange, SizesAttr
from .views import owners

__all__ = [
    "ControlOp",
    "FuncOp",
    "Graph",
    "IfOp",
    "RepeatOp",
    "RequireOp",
    "ReturnOp",
    "SizeOp",
    "SizeRange",
    "SizesAttr",
    "StateOp",
    "StoredOp",
    "WeightOp",
    "WriteOp",
    "YieldOp",
    "ops_in",
    "owners",
]

Graph = Dialect(
    "graph",
    [FuncOp, WeightOp, StateOp, WriteOp, IfOp, RepeatOp, SizeOp, RequireOp, ReturnOp, YieldOp],
    [TensorType, SizesAttr, ExprsAttr],
)
