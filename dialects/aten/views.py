"""Operators that pick or rearrange elements. All but `clone` share their input's memory."""

from ..index import Index
from ..tensor import shape_of, type_of
from .call import AtenOp, Kind, Parameter
from .checks import differ, require, require_axes, require_broadcast, require_shape
from .registry import operator, tensor


class AliasingOp(AtenOp):
    """A view op: its results alias the memory of `input`."""

    input = tensor()


class ReshapeOp(AtenOp):
    """An op whose result has the elements of `input`, in the same row-major order."""

    input = tensor()

    def verify_types(self) -> None:
        before, after = type_of(self.input).elements, self.result.type.elements
        require(not differ(before, after), self, f"{before} elements cannot become {after}")


class IdentityOp(ReshapeOp):
    def verify_types(self) -> None:
        require_shape(self, self.result, shape_of(self.input))


@operator
class AliasOp(IdentityOp, AliasingOp):
    name = "aten.alias"


@operator
class CloneOp(IdentityOp):
    name = "aten.clone"


@operator
class ViewOp(ReshapeOp, AliasingOp):
    name = "aten.view"
    size = Parameter[tuple[Index, ...]](Kind.LITERAL)


@operator
class SqueezeOp(ReshapeOp, AliasingOp):
    name = "aten.squeeze"
    dim = Parameter[int | tuple[int, ...]](Kind.LITERAL)


@operator
class UnsqueezeOp(ReshapeOp, AliasingOp):
    name = "aten.unsqueeze"
    dim = Parameter[int](Kind.LITERAL)


@operator
class ExpandOp(AliasingOp):
    name = "aten.expand"
    size = Parameter[tuple[Index, ...]](Kind.LITERAL)

    def verify_types(self) -> None:
        require_broadcast(self, self.input, self.result.type.shape)


@operator
class PermuteOp(AliasingOp):
    name = "aten.permute"
    dims = Parameter[tuple[int, ...]](Kind.LITERAL)

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(axis % len(self.dims) for axis in self.dims)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        require(sorted(self.order) == list(range(len(shape))), self, "dims is no permutation")
        require_shape(self, self.result, [shape[axis] for axis in self.order])


class AxisViewOp(AliasingOp):
    """A view that selects, slices or splits along the axis `dim`."""

    def verify_types(self) -> None:
        require_axes(self, self.input, [self.arguments["dim"]])


@operator
class SelectOp(AxisViewOp):
    name = "aten.select"
    dim = Parameter[int](Kind.LITERAL)
    index = Parameter[Index](Kind.LITERAL)


@operator
class SliceOp(AxisViewOp):
    name = "aten.slice"
    dim = Parameter[int](Kind.LITERAL, 0)
    start = Parameter[Index | None](Kind.LITERAL, None)
    end = Parameter[Index | None](Kind.LITERAL, None)
    step = Parameter[Index](Kind.LITERAL, 1)


@operator
class SplitOp(AxisViewOp):
    name = "aten.split_with_sizes"
    split_sizes = Parameter[tuple[Index, ...]](Kind.LITERAL)
    dim = Parameter[int](Kind.LITERAL, 0)


@operator
class DiagonalOp(AliasingOp):
    name = "aten.diagonal"
    offset = Parameter[int](Kind.LITERAL, 0)
    dim1 = Parameter[int](Kind.LITERAL, 0)
    dim2 = Parameter[int](Kind.LITERAL, 1)

    def verify_types(self) -> None:
        require_axes(self, self.input, [self.dim1, self.dim2])
