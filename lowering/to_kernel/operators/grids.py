"""Dynamic quantisation, on the grid that PyTorch's `quantize_dynamic` chooses for each call."""

from xdsl.dialects import math as ops

from ....dialects.index import Expr
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .reductions import Rows
from .table import lowers

# PyTorch widens a range until its steps are this large, and gives an empty one those of the other.
FINEST_SCALE, SCALE_OF_ZEROS = 6.1e-5, 0.1


@lowers("round_to_grid")
def round_to_grid(b: KernelBuilder, input: Tensor, steps: int) -> Tensor:
    """Quantises to bytes and back. The range of the input and of 0 is cut into so many `steps`."""
    rows, everywhere = Rows.of(input, None), [0] * input.rank
    lowest, highest = (rows.extreme(x, input.broadcast, DType.f32) for x in ("min", "max"))

    def low_and_step() -> tuple[Scalar, Scalar]:
        low, high = (x[everywhere].to(DType.f64) for x in (lowest, highest))
        step = (high.maximum(0) - low.minimum(0)) / steps
        return low.minimum(0), (1 / step.to(DType.f32)).equals(float("inf")).select(
            SCALE_OF_ZEROS, step
        )

    def zero_point() -> Scalar:
        low, step = low_and_step()
        return (-low / step).clamped(0, steps).apply(ops.RoundEvenOp)

    scale = b.map([], lambda: low_and_step()[1].maximum(FINEST_SCALE), DType.f32)
    inverse = b.map([], lambda: 1 / scale[()], DType.f32)
    zero = b.map([], zero_point, DType.u8)

    def code(*i: Expr) -> Scalar:
        # PyTorch has a fused multiply-add here, which rounds once.
        place = (input[i].to(DType.f64) * inverse[()] + zero[()]).to(DType.f32)
        return place.apply(ops.RoundEvenOp).clamped(0, 255)

    codes = b.map(input.shape, code, DType.u8)
    return b.map(input.shape, lambda *i: (codes[i].to(DType.f32) - zero[()]) * scale[()])
