"""fuse-dequantise: the arithmetic that dequantises a weight moves into the kernels that read it."""

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ....dialects.kernel import LoadOp, kernel_of
from ....dialects.source import inherit
from ....dialects.tensor import DType
from ....uint4 import UINT4
from ...compilation import Compilation, weight_name
from ...rewriting import Rewrite, RewritePass
from ...to_kernel.builder import KernelBuilder
from ..fusion.inlining import product_fed_by
from ..precision.proposals import accept
from .forms import Dequantised, Read, emit
from .products import MultiplyCodes


class LookUpCodes(Rewrite):
    """t = map (i, j) { codes[i, j] * s[i] }, t[row, j]  ->  codes[row, j] * s[row]"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, load: LoadOp, rewriter: PatternRewriter) -> None:
        if not load.is_lookup or load.padded or product_fed_by(load):
            return
        kernel, form = kernel_of(load), Dequantised.of(load.source)
        if kernel is None or form is None or (table := self.weights.of(form.codes.tensor)) is None:
            return
        rewriter.insertion_point = InsertPoint.before(kernel)
        b, name = KernelBuilder(rewriter, kernel), weight_name(form.codes.tensor)
        form, dtype = form.at(load.index(b.inside(load))), load.source_type.dtype
        wide = any(isinstance(x, Read) and x.dtype is DType.f64 for x in form.terms)
        exact = DType.f64 if wide else dtype.computed
        codes = table.view(form.dtype.numpy)
        if codes.size and int(codes.max()) - (least := int(codes.min())) < 16:
            nibbles = (codes - codes.min()).view(np.uint8).view(UINT4)
            value = b.weight(self.weights.add(name, nibbles))[form.codes.index].to(exact) + least
        else:
            value = form.code(b).to(exact)
        value = form.scaled(b, value - emit(b, form.zero, exact))
        value = (value if form.low == 0 else value + emit(b, form.low, exact)).to(dtype)
        assert load.parent is not None
        for op in load.parent.ops:
            inherit(op, load.location)
        self.report(load, f"{name} is dequantised as it is looked up")
        rewriter.replace(load, [], [value.value])


class FuseDequantise(RewritePass):
    name = "fuse-dequantise"
    REWRITES = (MultiplyCodes, LookUpCodes)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(x.dtype in (np.int8, np.uint8) for x in Compilation.of(ctx).weights.values()):
            super().apply(ctx, op)
            accept(op, [])  # which leaves one op for a weight that is tied
