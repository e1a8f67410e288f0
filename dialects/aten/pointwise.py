"""Element-wise operators."""

from xdsl.ir import SSAValue

from .call import AtenOp, Kind, Number, Parameter
from .checks import require_broadcast
from .registry import operator, tensor


class PointwiseOp(AtenOp):
    def verify_types(self) -> None:
        for operand in self.inputs:
            require_broadcast(self, operand, self.result.type.shape)


class UnaryOp(PointwiseOp):
    input = tensor()


class BinaryOp(PointwiseOp):
    input = Parameter[SSAValue | Number](Kind.OPERAND)
    other = Parameter[SSAValue | Number](Kind.OPERAND)


@operator
class AddOp(BinaryOp):
    name = "aten.add"
    alpha = Parameter[Number](Kind.LITERAL, 1)


@operator
class SubOp(BinaryOp):
    name = "aten.sub"
    alpha = Parameter[Number](Kind.LITERAL, 1)


@operator
class MulOp(BinaryOp):
    name = "aten.mul"


@operator
class DivOp(BinaryOp):
    name = "aten.div"


@operator
class ToCopyOp(UnaryOp):
    """A copy in the result's dtype."""

    name = "aten._to_copy"


@operator
class CopyOp(PointwiseOp):
    """`src`, in the shape and the dtype of `input`: the value that `input.copy_(src)` leaves."""

    name = "aten.copy"
    input = tensor()
    src = tensor()


@operator
class ExpOp(UnaryOp):
    name = "aten.exp"


@operator
class LogOp(UnaryOp):
    name = "aten.log"


@operator
class ReciprocalOp(UnaryOp):
    name = "aten.reciprocal"
