"""Finds the weights to store in fewer bits: the large ones of products, and lookup tables."""

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ....bfloat16 import without_bfloat16
from ....dialects.kernel import ContractOp, KernelOp, LoadOp, MapOp, PositionOp, kernel_of
from ....dialects.source import inherit
from ....dialects.tensor import DType
from ...compilation import Compilation, weight_name
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes, ProductAxes, is_depthwise
from ..weight_matrices import WeightMatrices
from ..winograd.choice import beats_direct
from .proposals import Proposal

# Smaller weights save next to nothing, and often hold what a model is most sensitive to.
FEWEST_ELEMENTS = 2048
SHORTEST_ROW = 16


def as_float32(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(without_bfloat16(array), np.float32)


class Narrowing(Rewrite):
    """A rewrite that only proposes lower-precision ops. Their new tensors go before the kernel."""

    TAKES: tuple[DType, ...]

    def __init__(self, compilation: Compilation, stage: str, yields_to_winograd: bool) -> None:
        super().__init__(compilation, stage)
        self.yields_to_winograd = yields_to_winograd
        self.proposals: list[Proposal] = []

    def propose(self, weight: LoadOp, op: Operation, narrow: Scalar) -> None:
        assert op.parent is not None
        for neighbour in op.parent.ops:  # the rewriter has not seen the new ones
            inherit(neighbour, op.location)
        self.proposals.append(Proposal(weight_name(weight.source), op, narrow.value))

    def is_large_weight(self, load: LoadOp) -> bool:
        weight = self.weights.of(load.source)
        is_large = weight is not None and weight.size >= FEWEST_ELEMENTS
        return is_large and load.source_type.dtype in self.TAKES and not load.padded

    def stored(self, b: KernelBuilder, name: str, array: np.ndarray) -> Tensor:
        return b.weight(self.weights.add(name, array))


class NarrowProduct(Narrowing):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        contract = kernel.product
        if not isinstance(contract, ContractOp) or contract.packed or contract.tiled:
            return
        is_left = self.is_large_weight(contract.lhs) and not contract.is_convolution
        if is_left and self.weights.of(contract.rhs.source) is None:
            assert contract.block.last_op is not None
            contract.block.last_op.operands = contract.yielded[::-1]
        if not self.is_large_weight(contract.rhs):
            return
        if is_depthwise(kernel):
            return self.decline(kernel, "a depthwise convolution has few weights for its results")
        matrices = WeightMatrices.of(contract, ProductAxes.of(kernel), self.weights)
        if matrices is None:
            return self.decline(kernel, "which weights it reads depends on the call")
        rewriter.name_hint = contract.lhs.source.name_hint
        b = KernelBuilder(rewriter, kernel)
        if (narrow := self.narrowed(b, kernel, contract, matrices)) is not None:
            self.propose(contract.rhs, contract, narrow)

    def faster_in_float(self, kernel: KernelOp, lhs: DType) -> str | None:
        """Says so, if the model of the machine expects more from Winograd's method."""
        target = self.compilation.target
        speed_up = max(target.speed_up(target.microkernels(lhs)[0]), 1)
        if self.yields_to_winograd and beats_direct(kernel, self.compilation, speed_up):
            return "it is faster in float32, by Winograd's method"
        return None

    def narrowed(
        self, b: KernelBuilder, kernel: KernelOp, contract: ContractOp, matrices: WeightMatrices
    ) -> Scalar | None:
        """Builds the lower-precision replacement for `contract`, or declines and returns None."""
        raise NotImplementedError


class NarrowTable(Narrowing):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, load: LoadOp, rewriter: PatternRewriter) -> None:
        kernel, shape = kernel_of(load), load.source_type.shape
        if kernel is None or len(shape) != 2 or not self.is_large_weight(load):
            return
        axes = Axes()
        row, _ = load.index(axes)
        looked_up: list[SSAValue] = [x for x in load.axes if isinstance(x.owner, PositionOp)]
        if [axes[x] for x in looked_up] != [row] or shape[1].evaluate({}) < SHORTEST_ROW:
            return
        rewriter.insertion_point = InsertPoint.before(kernel)
        if (narrow := self.narrowed(KernelBuilder(rewriter, kernel), load)) is not None:
            self.propose(load, load, narrow)

    def narrowed(self, b: KernelBuilder, load: LoadOp) -> Scalar | None:
        """Builds the lower-precision replacement for `load`, or declines and returns None."""
        raise NotImplementedError
