"""A call at an everyday size for each entry of PyTorch's OpInfo database.

Element-wise operators and reductions get theirs by their class, and the others from a table.
"""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from operator_workloads import ids, r, unit
from samples import ENTRIES, Calls, Sample
from torch.utils import _pytree as pytree

M, N = SHAPE = 512, 768
BLOCK = 32, 96, 128
# For one, two and three spatial axes.
IMAGES = {"1": (4, 64, 2000), "2": (2, 64, 56, 56), "3": (1, 32, 16, 28, 28)}


class Keywords:
    """The last of a row's arguments may be these."""

    def __init__(self, **given: Any) -> None:
        self.given = given


def x() -> torch.Tensor:
    return r(SHAPE)


def mask() -> torch.Tensor:
    return x() > 0


def signs(*shape: int) -> torch.Tensor:
    return r(shape).sign()


def definite(n: int = 128) -> torch.Tensor:
    """A positive definite matrix whose determinant is near 1."""
    factor = r(n, n) / (4 * math.sqrt(n))
    return factor @ factor.T + torch.eye(n)


def factors() -> tuple[torch.Tensor, torch.Tensor]:
    return tuple(torch.linalg.lu_factor(definite()))


def image(name: str) -> torch.Tensor:
    return r(IMAGES[next((n for n in IMAGES if f"{n}d" in name), "2")])


def convolved(name: str) -> tuple[Any, ...]:
    channels, rank = (input := image(name)).shape[1], input.ndim - 2
    return input, r(channels, channels, *[3] * rank), r(channels)


def resized(name: str) -> tuple[Any, ...]:
    mode = name.rpartition(".")[2]
    input = image({"linear": "1d", "trilinear": "3d"}.get(mode, ""))
    return input, Keywords(scale_factor=0.5 if mode == "area" else 2, mode=mode)


def unpooled(name: str) -> tuple[Any, ...]:
    pool = getattr(F, f"max_pool{(input := image(name)).ndim - 2}d")
    return *pool(input, 2, return_indices=True), 2


# Names or patterns, without `nn.functional.`, and their arguments. The first row that fits counts.
TABLE: dict[str, Callable[[str], tuple[Any, ...]]] = {
    # Element-wise
    "polygamma.* special.polygamma.*": lambda name: (unit(SHAPE) + 0.5, int(name[-1])),
    "mvlgamma.*": lambda name: (unit(SHAPE) + 3, int(name[-1])),
    "round.decimals_*": lambda name: (
        x(),
        Keywords(decimals=int(name[-1]) * (-1) ** ("neg" in name)),
    ),
    "div.floor_* div.trunc_*": lambda name: (x(), x(), Keywords(rounding_mode=name[4:9])),
    "bitwise_*_shift ldexp": lambda _: (ids(1000, *SHAPE), ids(20, *SHAPE)),
    "*pow* *xlog* special.zeta": lambda _: (unit(SHAPE) + 1.5, unit(SHAPE) + 0.5),
    "fill full_like": lambda _: (x(), 2.0),
    "threshold": lambda _: (x(), 0.1, -1.0),
    "clamp": lambda _: (x(), -1.0, 1.0),
    "prelu": lambda _: (x(), r(N)),
    "addcdiv addcmul lerp triplet_margin_*": lambda _: (x(), x(), x()),
    "where": lambda _: (x(), mask(), x()),
    "masked_fill native_dropout_backward": lambda _: (x(), mask(), 2.0),
    "to": lambda _: (x(), torch.float64),
    # Creation
    "arange signal.windows.*": lambda _: (M * N,),
    "signal.windows.gaussian": lambda _: (M * N, Keywords(std=1e5)),
    "signal.windows.general_cosine": lambda _: (M * N, Keywords(a=[0.5, 0.3, 0.2])),
    "linspace logspace": lambda _: (0, 1, M * N),
    "l??space.tensor_overload": lambda _: (r(()), r(()), M * N),
    "empty ones zeros": lambda _: (SHAPE,),
    "empty_permuted": lambda _: (SHAPE, (1, 0)),
    "empty_strided": lambda _: (SHAPE, (N, 1)),
    "new_empty_strided": lambda _: (x(), SHAPE, (N, 1)),
    "full": lambda _: (SHAPE, 2.0),
    "new_full": lambda _: (x(), SHAPE, 2.0),
    "eye tri?_indices": lambda _: SHAPE,
    "scalar_tensor": lambda _: (2.0,),
    "item": lambda _: (r(1),),
    "broadcast_shapes": lambda _: (SHAPE, (N,)),
    # Views and copies
    "new_* reshape view view_copy resize_": lambda _: (x(), (N, M)),
    "reshape_as view_as resize_as_": lambda _: (x(), r(N, M)),
    "broadcast_to expand expand_copy": lambda _: (r(M, 1), SHAPE),
    "broadcast_tensors expand_as": lambda _: (r(M, 1), x()),
    "as_strided as_strided_copy": lambda _: (x(), (M, M), (N, 1)),
    "as_strided_scatter": lambda _: (x(), r(M, M), (M, M), (N, 1)),
    "permute permute_copy": lambda _: (r(BLOCK), (2, 0, 1)),
    "movedim transpose transpose_copy": lambda _: (r(BLOCK), 1, 2),
    "chunk unsafe_chunk ?split": lambda _: (r(BLOCK), 4),
    "split unsafe_split": lambda _: (x(), M // 4),
    "split.list_args split_with_sizes*": lambda _: (x(), (100, 200, N - 300), 1),
    "unbind unbind_copy": lambda _: (r(M, 3, 256), 1),
    "narrow narrow_copy slice": lambda _: (x(), 1, 100, 600),
    "select": lambda _: (r(M, 3, N), 1, 2),
    "select_scatter": lambda _: (r(BLOCK), r(BLOCK[::2]), 1, 2),
    "slice_scatter": lambda _: (x(), r(M, 500), 1, 100, 600, 1),
    "diagonal_scatter": lambda _: (x(), r(M)),
    "diag diag_embed diagflat": lambda _: (r(M),),
    "diagonal diagonal_copy linalg.diagonal": lambda _: (r(64, 64, 64),),
    "squeeze squeeze.multiple squeeze_copy": lambda _: (r(M, 1, N), 1),
    "unflatten": lambda _: (x(), 1, (12, 64)),
    "unfold unfold_copy": lambda _: (x(), 1, 64, 32),
    "nn.functional.unfold": lambda _: (r(1, 16, 56, 56), 3, 1, 1),
    "flip": lambda _: (x(), (1,)),
    "roll": lambda _: (x(), (3, 5), (0, 1)),
    "repeat tile": lambda _: (r(M // 2, N // 4), (2, 4)),
    "repeat_interleave": lambda _: (r(M, N // 4), 4, 1),
    "cat stack": lambda _: ([r(M, N // 4) for _ in range(4)], 1),
    "column_stack [dhv]stack": lambda _: ([r(M, N // 4) for _ in range(4)],),
    "_chunk_cat": lambda _: ([r(M, N // 4) for _ in range(4)], 0, 4),
    "block_diag": lambda _: tuple(r(M // 4, N // 4) for _ in range(4)),
    "meshgrid.list_of_tensors": lambda _: ([r(M), r(N)], Keywords(indexing="ij")),
    "meshgrid.variadic_tensors": lambda _: (r(M), r(N), Keywords(indexing="ij")),
    "cartesian_prod outer": lambda _: (r(M), r(N)),
    "combinations": lambda _: (r(M * N), 1),
    "constant_pad_nd pad.constant": lambda _: (image(""), (1, 1, 1, 1)),
    "pad.replicate_negative": lambda _: (image(""), (-2, 3, 1, -1), "replicate"),
    "pad.*": lambda name: (image(""), (1, 1, 1, 1), name.rpartition(".")[2]),
    "pixel_*shuffle channel_shuffle": lambda _: (image(""), 2),
    # Positions from data
    "__getitem__": lambda _: (x(), ids(M, M)),
    "take": lambda _: (x(), ids(M * N, *SHAPE)),
    "put": lambda _: (x(), ids(M * N, 50_000), r(50_000), True),
    "gather": lambda _: (x(), 1, ids(N, *SHAPE)),
    "take_along_dim": lambda _: (x(), ids(N, *SHAPE), 1),
    "index_select": lambda _: (x(), 0, ids(M, M)),
    "index_add index_copy": lambda _: (x(), 0, torch.randperm(M), x()),
    "index_fill": lambda _: (x(), 0, ids(M, 100), 2.0),
    "index_put": lambda _: (x(), (torch.randperm(M),), x()),
    "index_reduce.*": lambda name: (x(), 0, ids(M, M), x(), name.rpartition(".")[2]),
    "scatter scatter_add": lambda _: (x(), 1, ids(N, *SHAPE), x()),
    "scatter_reduce.*": lambda name: (x(), 1, ids(N, *SHAPE), x(), name.rpartition(".")[2]),
    "_unsafe_masked_index": lambda _: (x(), mask(), [ids(M, M)], 0.0),
    "_unsafe_masked_index_put_accumulate": lambda _: (x(), mask(), [ids(M, M)], x()),
    "embedding": lambda _: (r(30_000, N), ids(30_000, M)),
    "embedding_bag": lambda _: (r(30_000, 64), ids(30_000, M, 20)),
    "one_hot": lambda _: (ids(N, M), N),
    "masked_select": lambda _: (x(), mask()),
    "masked_scatter": lambda _: (x(), mask(), x()),
    "nonzero argwhere all any count_nonzero": lambda _: (mask(),),
    "nonzero_static": lambda _: (mask(), Keywords(size=M * N // 2)),
    "unravel_index": lambda _: (ids(M * N, 100_000), SHAPE),
    "max_unpool*": unpooled,
    # Order and counting
    "bincount unique unique_consecutive": lambda _: (ids(1000, 100_000),),
    "bucketize": lambda _: (x(), r(100).sort().values),
    "searchsorted": lambda _: (r(1000).sort().values, x()),
    "isin": lambda _: (ids(1000, *SHAPE), ids(1000, 20)),
    "kthvalue topk": lambda _: (x(), 10),
    "mode": lambda _: (ids(100, *SHAPE),),
    "*quantile": lambda _: (x(), 0.3, 1),
    # Along an axis
    "masked.norm*": lambda _: (x(), 2.0, 1, Keywords(mask=mask())),
    "masked.logaddexp": lambda _: (x(), x(), Keywords(input_mask=mask(), other_mask=mask())),
    "masked.*": lambda _: (x(), 1, Keywords(mask=mask())),
    "*softm??.with_dtype": lambda _: (x(), 1, Keywords(dtype=torch.float64)),
    "_softmax_backward_data": lambda _: (x(), x(), 1, torch.float32),
    "*softmax* softmin cum[mps][airu]* log*sumexp m??.reduction_with_dim unsqueeze*": lambda _: (
        x(),
        1,
    ),
    "sum_to_size": lambda _: (x(), (1, N)),
    "renorm": lambda _: (x(), 2, 0, 1.0),
    "norm.inf": lambda _: (x(), math.inf),
    "cross linalg.cross": lambda _: (r(100_000, 3), r(100_000, 3), Keywords(dim=1)),
    # Products and matrices
    "mm matmul __rmatmul__ inner": lambda _: (r(256, 256), r(256, 256)),
    "addmm addmm.decomposed": lambda _: (r(256), r(256, 256), r(256, 256)),
    "linear": lambda _: (r(256, 256), r(256, 256), r(256)),
    "bmm bmm.*": lambda _: (r(12, 128, 64), r(12, 64, 128)),
    "addbmm baddbmm": lambda _: (r(128, 128), r(12, 128, 64), r(12, 64, 128)),
    "mv": lambda _: (x(), r(N)),
    "addmv": lambda _: (r(M), x(), r(N)),
    "addr": lambda _: (x(), r(M), r(N)),
    "dot vdot": lambda _: (unit(M * N), unit(M * N)),
    "einsum": lambda _: ([r(12, 128, 64), r(12, 128, 64)], "hqd,hkd->hqk"),
    "tensordot": lambda _: (r(128, 16, 32), r(16, 32, 128)),
    "kron": lambda _: (r(16, 24), r(32, 32)),
    "bilinear": lambda _: (r(128, 64), r(128, 64), r(32, 64, 64)),
    "cdist": lambda _: (r(256, 64), r(256, 64)),
    "pdist": lambda _: (r(256, 64),),
    "linalg.multi_dot": lambda _: ([r(256, 256) for _ in range(3)],),
    "linalg.matrix_power": lambda _: (definite(), 5),
    "linalg.vander": lambda _: (unit(10_000), Keywords(N=16)),
    "linalg.tensorinv": lambda _: (definite().view(8, 16, 8, 16),),
    "linalg.solve linalg.solve_ex": lambda _: (definite(), r(128, 16)),
    "linalg.tensorsolve": lambda _: (definite(), r(128)),
    "linalg.solve_triangular": lambda _: (definite(), r(128, 16), Keywords(upper=True)),
    "cholesky_solve triangular_solve": lambda _: (r(128, 16), definite()),
    "linalg.lu_solve": lambda _: (*factors(), r(128, 16)),
    "lu_solve": lambda _: (r(128, 16), *factors()),
    "lu_unpack": lambda _: factors(),
    "*cholesky* linalg.inv* linalg.lu* lu linalg.det *logdet": lambda _: (definite(),),
    "stft": lambda _: (r(160_000), 512, Keywords(window=unit(512), return_complex=False)),
    "fft.*fft fft.*fft[2n]": lambda _: (r(256, 257),),
    # Layers
    "conv?d conv_transpose?d": convolved,
    "adaptive_*": lambda name: (image(name), 7),
    "avg_pool?d max_pool?d": lambda name: (image(name), 3, 2, 1),
    "interpolate.*": resized,
    "upsample_*": lambda _: (image(""), (112, 112)),
    "_upsample_bilinear2d_aa": lambda _: (image(""), (24, 24), False, None),
    "grid_sample": lambda _: (image(""), unit(2, 56, 56, 2) * 2 - 1, Keywords(align_corners=False)),
    "grid_sampler_2d": lambda _: (image(""), unit(2, 56, 56, 2) * 2 - 1, 0, 0, False),
    "grid_sampler_3d": lambda _: (image("3d"), unit(1, 16, 28, 28, 3) * 2 - 1, 0, 0, False),
    "layer_norm rms_norm": lambda _: (x(), (N,), r(N)),
    "native_layer_norm": lambda _: (x(), (N,), r(N), r(N), 1e-5),
    "group_norm local_response_norm": lambda _: (image(""), 8),
    "native_group_norm": lambda _: (image(""), r(64), r(64), 2, 64, 56 * 56, 8, 1e-5),
    "instance_norm": lambda _: (image(""),),
    "_batch_norm_with_update": lambda _: (image(""), r(64), r(64), r(64), unit(64), 0.0, 1e-5),
    "feature_alpha_dropout.*": lambda _: (x(), Keywords(training=False)),
    # Losses
    "cross_entropy nll_loss multi_margin_loss": lambda _: (x(), ids(N, M)),
    "linear_cross_entropy*": lambda _: (r(M, 64), r(N, 64), ids(N, M)),
    "multilabel_margin_loss": lambda _: (r(M, 64), F.pad(ids(64, M, 3), (0, 61), value=-1)),
    "binary_cross_entropy* kl_div": lambda _: (unit(SHAPE), unit(SHAPE)),
    "cosine_embedding_loss": lambda _: (x(), x(), signs(M)),
    "margin_ranking_loss": lambda _: (x(), x(), signs(*SHAPE)),
    "hinge_embedding_loss *soft_margin_loss": lambda _: (x(), signs(*SHAPE)),
    "*_loss dist cosine_similarity pairwise_distance linalg.vecdot logaddexp2": lambda _: (
        x(),
        x(),
    ),
    # One operand will do.
    "*_like alias_copy atleast_* clone contiguous flatten ravel resolve_* zero_ [HTt] t_copy m[HT] "
    "flip?? rot90 fft.*shift tri[lu] trace diff gradient *trapezoid trapz *sort *median histc "
    "aminmax m??.reduction_no_dim norm norm.fro normalize *_mean* gelu glu hardswish leaky_relu": (
        lambda _: (x(),)
    ),
}


def call_of(entry: str) -> Calls | None:
    """A model that calls the entry's operator once, or None if there is no case for it."""
    if (arguments := _from_the_table(entry) or _by_class(entry)) is None:
        return None
    keywords = arguments[-1].given if isinstance(arguments[-1], Keywords) else {}
    first, *rest = arguments[:-1] if keywords else arguments
    return Calls(entry, [Sample(0, *pytree.tree_flatten((first, rest, keywords)))])


def _from_the_table(entry: str) -> tuple[Any, ...] | None:
    for name in (entry, entry.removeprefix("nn.functional.")):
        for patterns, arguments in TABLE.items():
            if name in patterns.split():
                return arguments(name)
    name = entry.removeprefix("nn.functional.")
    rows = (row for key, row in TABLE.items() if any(fnmatchcase(name, x) for x in key.split()))
    return (row := next(rows, None)) and row(name)


def _by_class(entry: str) -> tuple[Any, ...] | None:
    op = ENTRIES[entry]

    def operand() -> torch.Tensor:
        if not op.supports_dtype(torch.float32, "cpu"):
            return ids(1000, *SHAPE)
        low, high = getattr(op, "domain", (None, None))
        return x() if low is None else low + (unit(SHAPE) * 0.98 + 0.01) * ((high or low + 4) - low)

    match type(op).__name__:
        case "UnaryUfuncInfo":
            return (operand(),)
        case "BinaryUfuncInfo":
            return operand(), operand()
        case "ReductionOpInfo":
            return x(), Keywords(dim=1)
    return None
