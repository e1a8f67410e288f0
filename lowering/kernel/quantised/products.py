"""Finds the products with a dequantised weight, and chooses how each multiplies its codes."""

from collections.abc import Hashable

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import at_most
from ....dialects.kernel import ContractOp, LoadOp, MapOp
from ....dialects.source import inherit
from ...compilation import Compilation, weight_name
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder
from ..axes import Axes, ProductAxes, is_depthwise
from ..layout.padding import ReadPadded
from ..precision.rewrites import SHORTEST_ROW
from .dots import BYTES, QuantisedProduct
from .forms import Dequantised, is_code, varies
from .left_factors import LeftFactors
from .matrices import QuantisedMatrix


class MultiplyCodes(Rewrite):
    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self._padding, self._made = ReadPadded(compilation, stage), dict[Hashable, SSAValue]()

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if not isinstance(contract := kernel.product, ContractOp):
            return
        if not (form := self._weight(contract.rhs)):
            may_swap = not contract.is_convolution and self.weights.of(contract.rhs.source) is None
            if not may_swap or not (form := self._weight(contract.lhs)):
                return
            assert contract.block.last_op is not None
            contract.block.last_op.operands = contract.yielded[::-1]
        self._padding.match_and_rewrite(kernel, rewriter)
        name, b = weight_name(form.codes.tensor), KernelBuilder(rewriter, kernel)
        left, roles = LeftFactors(b, rewriter, kernel, contract, self._made), ProductAxes.of(kernel)

        def decline(why: str) -> None:
            self.decline(kernel, f"{name} is dequantised in each call: {why}")

        if (matrix := QuantisedMatrix.of(form, contract, roles, self.weights)) is None:
            return decline("its scales, or which of its codes are read, depend on the call")
        if is_depthwise(kernel) or not left.has_runs:
            return decline(f"its product sums over no runs of {SHORTEST_ROW} or more")
        if not matrix.is_finite:
            return decline("a scale is NaN, infinite or nearly so")
        product = QuantisedProduct(self.compilation, name, left, matrix, roles)
        if (input := _quantised_input(contract)) and (factors := product.byte_factors(input)):
            result, how = product.of_integers(input, *factors), "is multiplied in integers"
        elif product.can_expand:
            result, how = product.of_floats(), "is expanded in registers"
        else:
            return decline(f"only float32 is expanded, and only in groups of a multiple of {BYTES}")
        for op in kernel.block.ops:
            inherit(op, contract.location)
        self.report(kernel, f"{name} {how}")
        rewriter.replace(contract, [], [result.value])

    def _weight(self, factor: LoadOp) -> Dequantised | None:
        form = None if factor.padded else Dequantised.of(factor.source)
        return form if form and self.weights.of(form.codes.tensor) is not None else None


def _quantised_input(contract: ContractOp) -> Dequantised | None:
    """The form of the left factor, if the same scale and zero point hold for all that is summed."""
    if (form := Dequantised.of(contract.lhs.source)) is None or form.low != 0:
        return None
    axes = Axes()
    index = contract.lhs.index(axes)
    for n in contract.lhs.unproved(index):
        strides = map(index[n].stride, axes.values())
        if not all(x is not None and at_most(0, x) for x in strides):
            return None  # how far the padding reaches is not known
        if not is_code(form.zero, form.dtype):
            return None  # no code is known that stands for it
        if any(varies(term, form.index[n]) for term in form.terms):
            return None
    terms = form.at(index).terms
    return None if any(varies(x, axes[k]) for x in terms for k in contract.axes) else form
