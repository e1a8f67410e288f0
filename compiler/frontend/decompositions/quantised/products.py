"""ATen's products with integer weights."""

from functools import cache

import torch
from torch import Tensor

from ...torch_compat import without_modes
from ..table import aten, decomposes

# More columns than a block of packed four-bit weights has, on any CPU.
_PROBED_COLUMNS = 256


@decomposes("_int_mm.default")
def int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """float64 holds these sums exactly, and is quick even where neither factor is a weight."""
    return (input.double() @ mat2.double()).long().int()


@decomposes("_weight_int8pack_mm.default")
def int8_mm(input: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (input.float() @ weight.float().T * scales.float()).to(input.dtype)


@decomposes("_weight_int4pack_mm_for_cpu.default")
def int4_mm(input: Tensor, packed: Tensor, group: int, scales_and_middles: Tensor) -> Tensor:
    scales, middles = scales_and_middles.float().permute(2, 1, 0)[..., None]
    weight = (_unpacked(packed).unflatten(1, (-1, group)).float() - 8) * scales + middles
    return (input.float() @ weight.flatten(1).T).to(input.dtype)


def _unpacked(packed: Tensor) -> Tensor:
    """The `[N, K]` codes of a weight that PyTorch has packed for this CPU.

    It is cut into blocks of some of the N, and each is transposed. A byte holds two neighbours, or
    in a whole block perhaps one from each half of it.
    """
    (count, half_depth), (block, is_by_halves) = packed.shape, _packing()

    def blocks(part: Tensor, width: int, is_by_halves: bool) -> Tensor:
        pairs = part.reshape(-1, 2 * half_depth, width // 2).mT
        return torch.stack([pairs & 15, pairs >> 4], 1 if is_by_halves else 2).flatten(0, 2)

    whole = count - count % block
    parts = (packed[:whole], block, is_by_halves), (packed[whole:], count - whole, False)
    return torch.cat([blocks(*part) for part in parts if part[0].shape[0]])


@cache
def _packing() -> tuple[int, bool]:
    """The width of a block, and whether a byte spans its halves. Only a trial can tell."""
    with without_modes():
        codes = torch.zeros(_PROBED_COLUMNS, 2, dtype=torch.int32)
        codes[1, 0], codes[0, 1] = 1, 2
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
    return 2 * packed.index(2), packed[0] == 0
