"""fuse-epilogues: the element-wise ops after a product run on each tile before it is stored."""

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ....dialects.index import Shape, count_calls, unflatten
from ....dialects.kernel import DotOp, LoadOp, MapOp
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.operators.views import reshaped
from ..axes import Axes, ProductAxes, proper_axes
from .inlining import FusionPass, all_loads_of, count_indices, inline, loads_of, sole_consumer


class FuseEpilogue(Rewrite):
    """t = map (i, j) { contract }, map (j, i) { g(t[i, j]) }  ->  map (j, i) { g(contract) }

    So a bias, an activation, a residual and a permutation all fuse alike.
    """

    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        consumer, loads = sole_consumer(producer), loads_of(producer)
        if producer.product is None or not isinstance(consumer, MapOp):
            return
        if takes_each_once(consumer, producer) and keeps_roles(producer, loads[0]):
            consumer.location = producer.location  # users look for a product, not for its ReLU
            if _flattens_an_image(producer, consumer, loads[0]):
                _unflatten(consumer, producer.extents, rewriter)
            inline(producer, loads_of(producer), rewriter)


def takes_each_once(consumer: MapOp, producer: MapOp) -> bool:
    """Whether `consumer` is element-wise, with one result for each element of `producer`."""
    loads = loads_of(producer)
    if consumer.product or consumer.reductions or count_indices(loads) > 1:
        return False
    is_as_large = consumer.result.type.elements == producer.result.type.elements
    return is_as_large and set(loads[0].axes) == set(proper_axes(consumer))


def _flattens_an_image(producer: MapOp, consumer: MapOp, load: LoadOp) -> bool:
    """Whether `consumer` takes a convolution's pixels as one axis, as tokens, for other kernels.

    A window slides along rows and columns, so the schedules need those as axes.
    """
    axes = Axes()
    if not producer.convolution or not count_calls(load.index(axes)):
        return False
    is_only_loaded = len(loads_of(consumer)) == len(list(consumer.result.uses))
    return is_only_loaded and axes.offset(load) == axes.position(consumer.axes)


def _unflatten(kernel: MapOp, shape: Shape, rewriter: PatternRewriter) -> None:
    """Gives `kernel` another shape, and has its readers find each element there."""
    rewriter.insertion_point = InsertPoint.after(kernel)
    rewriter.name_hint = kernel.result.name_hint
    readers, axes = loads_of(kernel), Axes()
    new = reshaped(Tensor(KernelBuilder(rewriter, kernel), kernel.result), shape).value
    for load in readers:
        index = unflatten(axes.offset(load), shape)
        rewriter.replace(load, load.redirected(new, index, axes.by_variable))
    inline(kernel, all_loads_of(kernel), rewriter)


def keeps_roles(producer: MapOp, load: LoadOp) -> bool:
    """Whether `load` keeps the product's batch, row and column axes apart.

    An axis that ran over both rows and columns would leave no tile to keep in registers.
    """
    index = dict(zip(producer.axes, load.index(Axes()), strict=True))
    roles = ProductAxes.of(producer)
    sizes = (v.is_size for axis in roles.batch + roles.columns for v in index[axis].variables)
    if isinstance(producer.product, DotOp) and any(sizes):
        return False  # its weight is packed before the sizes are known
    batch, rows, columns = (
        {variable for axis in role for variable in index[axis].variables if not variable.is_size}
        for role in (roles.batch, roles.rows, roles.columns)
    )
    return not (batch & rows or batch & columns or rows & columns)


class FuseEpilogues(FusionPass):
    name = "fuse-epilogues"
    REWRITES = (FuseEpilogue,)
