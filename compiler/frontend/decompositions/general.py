"""Decompositions of products, distances and indexed updates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .table import LIBRARY, aten, decomposes


@decomposes("dropout.default")
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Eval-mode dropout as an alias, so that a write reaches both tensors, as in eager PyTorch.

    PyTorch's own decomposition clones the operand.
    """
    return aten.alias(input)


@decomposes("lift_fresh_copy.default")
def lift_fresh_copy(input: Tensor) -> Tensor:
    return input.clone()


@decomposes("angle.default")
def angle(input: Tensor) -> Any:
    """The angle of a real float tensor. From PyTorch 2.16 on, the angle of -0.0 is pi."""
    if not input.is_floating_point() or not _HAS_SIGNED_ZEROS:
        return NotImplemented
    return torch.atan2(torch.zeros_like(input), input)


_HAS_SIGNED_ZEROS = bool(torch.tensor(-0.0, device="cpu").angle())


@decomposes("addbmm.default")
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)


@decomposes("_trilinear.default")
def trilinear(*arguments: Any) -> Tensor:
    """`_trilinear` as an einsum. Takes three tensors, the axes each lacks, and the axes to sum."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    axes = range(tensors[0].ndim + len(lacking[0]))

    def without(some: Sequence[int]) -> list[int]:
        return [axis for axis in axes if axis not in some and axis - len(axes) not in some]

    operands = (x for pair in zip(tensors, map(without, lacking), strict=True) for x in pair)
    return torch.einsum(*operands, without(summed))


def _lengths(vectors: Tensor, p: float) -> Tensor:
    is_empty = statically_known_true(vectors.numel() == 0)  # which the infinity norm refuses
    return torch.linalg.vector_norm(vectors, 1 if is_empty else p, -1)


@decomposes("_cdist_forward.default")
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


@decomposes("_pdist_forward.default")
def pdist(input: Tensor, p: float = 2) -> Tensor:
    count = input.shape[0]
    pairs = torch.nonzero_static(torch.ones(count, count).triu(1), size=count * (count - 1) // 2)
    return _lengths(input[pairs[:, 0]] - input[pairs[:, 1]], p)


@decomposes("index_reduce.default")
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Tensor:
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return input.scatter_reduce(
        dim, index.long().reshape(shape).expand_as(source), source, reduce, **options
    )


@decomposes("put.default")
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return input.flatten().index_put([index.flatten()], source.flatten(), accumulate).view_as(input)


@decomposes("bucketize.Tensor", "bucketize.Scalar")
def bucketize(input: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return torch.searchsorted(boundaries, input, **options)


@decomposes("new_empty_strided.default")
def new_empty_strided(input: Tensor, size: Any, stride: Any, dtype: Any = None, **_: Any) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype or input.dtype)


@decomposes("pad.default")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Circular padding as a slice of a tiling, which is one index map and no chain of copies."""
    if mode != "circular" or not all(statically_known_true(width >= 0) for width in pad):
        return NotImplemented
    for n, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        length, copies = input.shape[-1 - n], [3] + [1] * n
        tiled = input.repeat([1] * (input.ndim - len(copies)) + copies)
        input = tiled.narrow(-1 - n, length - before, before + length + after)
    return input.contiguous()


@decomposes("eye.default", "eye.m")
def eye(n: int, m: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    """PyTorch's own decomposition counts past 255 in uint16, which is not supported."""
    is_diagonal = torch.arange(n)[:, None] == torch.arange(n if m is None else m)
    return is_diagonal.to(dtype or torch.get_default_dtype())


@decomposes("multilabel_margin_loss.default")
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """PyTorch's own decomposition also counts what follows the -1 that ends a list of labels."""
    scores, labels = torch.atleast_2d(input, target)
    is_listed = (labels < 0).cumsum(1) == 0
    labels = labels.where(is_listed, 0)
    is_label = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) > 0
    margins = 1 - scores.gather(1, labels)[:, :, None] + scores[:, None]
    counts = is_listed[:, :, None] & ~is_label[:, None] & (margins > 0)
    losses = margins.where(counts, 0).sum((1, 2)) / scores.shape[1]
    return (lambda x: x.view(input.shape[:-1]), torch.mean, torch.sum)[reduction](losses)


@decomposes("resize.default")
def resize(input: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    count = torch.Size(size).numel()
    return torch.constant_pad_nd(input.flatten(), [0, count - input.numel()]).view(size)


@decomposes("rrelu_with_noise_functional.default")
def rrelu(
    input: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    return (
        NotImplemented if training else (aten.leaky_relu(input, (lower + upper) / 2), noise.clone())
    )


@decomposes("embedding_renorm.default")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    shrunk = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return weight.index_put([indices.flatten()], shrunk)


LIBRARY.define(
    "embedding_bag(Tensor weight, Tensor indices, Tensor offsets, int mode, "
    "Tensor? per_sample_weights, bool include_last_offset, int padding_idx) -> Tensor"
)


@torch.library.register_fake("stepwell::embedding_bag", lib=LIBRARY)
@torch.library.impl(LIBRARY, "embedding_bag", "CPU")
def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, *options: Any) -> Tensor:
    """The first result of PyTorch's operator."""
    return aten._embedding_bag(weight, indices, offsets, False, mode, False, *options)[0]


# It has no lowering, so a model that uses what only the backward pass needs is refused.
LIBRARY.define("embedding_bag_records(Tensor indices) -> Tensor")
LIBRARY.impl("embedding_bag_records", torch.empty_like, "Meta")


@decomposes("_embedding_bag.default", "_embedding_bag_forward_only.default")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    options = mode, per_sample_weights, include_last_offset, padding_idx
    records = (torch.ops.stepwell.embedding_bag_records(indices) for _ in range(3))
    return torch.ops.stepwell.embedding_bag(weight, indices, offsets, *options), *records
