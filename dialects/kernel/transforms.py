"""The kernels for Fourier transforms and Gaussian elimination, which a formula would make slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, Self, TypeAlias, get_args

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Shape, at_most
from ..tensor import DType, TensorType, parse_dtype
from .kernels import TensorOp, require_mode
from .loops import parse_axes, parse_body

FourierMode: TypeAlias = Literal["forward", "backward", "from_real", "to_real"]
EliminationMode: TypeAlias = Literal["pivoted", "symmetric", "lower", "upper"]

# One kernel.fourier takes so many complex numbers, if their count has only these prime factors.
LONGEST_FOURIER, FOURIER_PRIMES = 4096, (2, 3, 5, 7, 11, 13)


def is_smooth(length: int) -> bool:
    """Whether a length is a product of FOURIER_PRIMES."""
    for prime in FOURIER_PRIMES:
        while length > 1 and length % prime == 0:
            length //= prime
    return length == 1


@irdl_op_definition
class FourierOp(TensorOp):
    """The discrete Fourier transform along the second of three axes, without normalisation.

    The body yields a real and an imaginary part, and the result has them along a first axis of 2.
    `from_real` goes forward from an even number of reals, and gives the spectrum up to its middle.
    `to_real` goes backward from that. A length that is not constant is a power of two up to
    LONGEST_FOURIER, by construction.
    """

    name = "kernel.fourier"
    YIELDS: ClassVar[Sequence[int]] = (1, 2)

    mode = prop_def(StringAttr)

    @staticmethod
    def result_shape(mode: str, extents: Shape) -> Shape:
        outer, length, inner = extents
        if mode == "to_real":
            return Expr.of(1), outer, (length - 1) * 2, inner
        return Expr.of(2), outer, length // 2 + 1 if mode == "from_real" else length, inner

    @property
    def length(self) -> Expr:
        """How many complex numbers are transformed. Two reals count as one."""
        given = self.extents[1]
        return {"from_real": given // 2, "to_real": given - 1}.get(self.mode.data, given)

    def verify_body(self) -> None:
        mode, type = self.mode.data, self.result.type
        if mode not in get_args(FourierMode) or len(self.axes) != 3:
            raise VerifyException(f"it needs three axes, and one of {get_args(FourierMode)}")
        parts = [type.dtype.scalar] * (1 if mode == "from_real" else 2)
        if type.dtype not in (DType.f32, DType.f64) or [x.type for x in self.yielded] != parts:
            raise VerifyException(f"it yields {len(parts)} of its result's type, f32 or f64")
        is_odd = mode == "from_real" and self.extents[1] % 2 != 0
        if is_odd or type.shape != self.result_shape(mode, self.extents):
            raise VerifyException(f"its axes do not make a {type.text}")
        length = self.length.constant
        if length is not None and not (is_smooth(length) and length <= LONGEST_FOURIER):
            raise VerifyException(
                f"its length must be a product of {FOURIER_PRIMES}, up to {LONGEST_FOURIER}"
            )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        mode = parser.parse_identifier()
        axes, extents = parse_axes(parser)
        if len(axes) != 3:
            parser.raise_error("expected three axes")
        parser.parse_punctuation("->")
        type = TensorType.of(parse_dtype(parser), cls.result_shape(mode, extents))
        decisions = cls.parse_decisions(parser)
        body = parse_body(parser, axes)
        return cls.over(extents, body, [type], mode=StringAttr(mode), **decisions)


@irdl_op_definition
class EliminateOp(TensorOp):
    """Gaussian elimination on the float64 matrices that the body yields along its last two axes.

    `pivoted` gives the LU factorisation of all rows but the last, with L below the diagonal. The
    last row tells which row each step took its pivot from. `symmetric` takes the pivots in order,
    from a square of which only the upper triangle counts. With `lower` or `upper`, that triangle of
    the leading square is a linear system, and each further column is replaced by its solution.
    """

    name = "kernel.eliminate"

    mode = prop_def(StringAttr)

    def verify_body(self) -> None:
        super().verify_body()
        require_mode(self.mode, EliminationMode)
        mode = self.mode.data
        if len(self.axes) < 2 or self.result.type.dtype is not DType.f64:
            raise VerifyException("it needs two axes, and gives f64")
        if mode == "symmetric" and self.extents[-2] != self.extents[-1]:
            raise VerifyException("it needs as many columns as rows")
        if mode == "pivoted" and not at_most(1, self.extents[-2]):
            raise VerifyException("it needs a row for the pivots")
        if mode != "pivoted" and not at_most(*self.extents[-2:]):
            raise VerifyException("it needs at least as many columns as rows")
