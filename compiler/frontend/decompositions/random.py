"""Random operators, in terms of `random_key` and the generator `threefry`.

They have PyTorch's distributions, but not its numbers, whose generator gives one after another.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....lowering.to_kernel.operators.random import PARITY, ROTATIONS, ROUNDS
from ..torch_compat import assume
from .table import LIBRARY, aten, decomposes

# Each call gives another key, which the import derives from that of the whole function's call.
LIBRARY.define("random_key(Tensor zero) -> Tensor")
LIBRARY.define("threefry(Tensor input, Tensor other) -> Tensor")
LIBRARY.impl("random_key", torch.zeros_like, "CompositeExplicitAutograd")
LIBRARY.impl("threefry", torch.add, "Meta")


@torch.library.impl(LIBRARY, "threefry", "CPU")
def _in_pytorch(key: Tensor, counter: Tensor) -> Tensor:
    """The Threefry kernel for eager PyTorch, used by the comparison with the model and `verify`."""
    key, counter = torch.broadcast_tensors(key, counter)
    keys, words = (
        np.ascontiguousarray(x.numpy()).reshape(-1, 1).view(np.uint32).T for x in (key, counter)
    )
    (a, b), keys = words + keys, [*keys, keys[0] ^ keys[1] ^ PARITY]
    for round in range(ROUNDS):
        a, distance = a + b, ROTATIONS[round % 8]
        b = (b << distance | b >> 32 - distance) ^ a
        if round % 4 == 3:
            n = round // 4 + 1
            a, b = a + keys[n % 3], b + keys[(n + 1) % 3] + n
    return torch.from_numpy(np.stack([a, b], 1).view(np.int64)).view(counter.shape)


def _bits(size: Sequence[int]) -> Tensor:
    key = torch.ops.stepwell.random_key(torch.zeros((), dtype=torch.int64))
    return torch.ops.stepwell.threefry(key, torch.arange(math.prod(size)).view(size))


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """A uniform float in [0, 1), with as many bits as `dtype` holds, so none rounds up to 1."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    wide = torch.promote_types(dtype, torch.float32)
    return ((bits & (1 << digits) - 1).to(wide) * 2.0**-digits).to(dtype)


def _positive_fraction(bits: Tensor) -> Tensor:
    """A uniform float64 in the open interval (0, 1)."""
    return ((bits & (1 << 52) - 1).double() + 0.5) * 2.0**-52


def _random(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that registers the decomposition of random operators.

    A call with the model's own `torch.Generator` cannot be followed, and stays unsupported.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @decomposes(*names)
        def checked(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            options = {x: v for x, v in kwargs.items() if x not in _IN_THE_TYPE}
            return function(*args, **options) if generator is None else NotImplemented

        return function

    return register


_IN_THE_TYPE = {"layout", "device", "pin_memory", "memory_format"}


@_random("rand.default", "rand.generator")
def rand(size: Sequence[int], dtype: Any = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        return torch.complex(*rand([2, *size], dtype.to_real()))
    return _fraction(_bits(size), dtype)


@_random("randn.default", "randn.generator")
def randn(size: Sequence[int], dtype: Any = None) -> Tensor:
    """Normal samples by the Box-Muller transform. Below float64, one word's two halves suffice."""
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        return torch.complex(*randn([2, *size], dtype.to_real()) * math.sqrt(0.5))
    if dtype is torch.float64:
        first, second = _bits([2, *size])
        length, angle = _positive_fraction(first), _fraction(second, dtype)
    else:
        bits = _bits(size)
        length = ((bits >> 32 & 0xFFFFFFFF).float() + 0.5) * 2.0**-32
        angle = _fraction(bits, torch.float32)
    return ((-2 * length.log()).sqrt() * (2 * math.pi * angle).cos()).to(dtype)


@_random("randint.low", "randint.low_generator")
def randint(low: Any, high: Any, size: Sequence[int], dtype: Any = None) -> Tensor:
    """Uniform integers, as 63 random bits modulo the range.

    For a range of 2⁴⁰, the bias is one part in eight million.
    """
    assume(low < high)
    if isinstance(high - low, int) and high - low >= 1 << 63:
        return (
            NotImplemented if high - low < (1 << 64) - 1 else _bits(size).to(dtype or torch.int64)
        )
    return ((_bits(size) & (1 << 63) - 1) % (high - low) + low).to(dtype or torch.int64)


@_random("randint.default", "randint.generator")
def randint_from_zero(high: Any, size: Sequence[int], dtype: Any = None) -> Tensor:
    return randint(0, high, size, dtype)


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(input: Tensor, *bounds: Any, dtype: Any = None) -> Tensor:
        return draw(*bounds, input.shape, dtype or input.dtype)

    return like


_random("rand_like.default", "rand_like.generator")(_like(rand))
_random("randn_like.default", "randn_like.generator")(_like(randn))
_random("randint_like.default", "randint_like.generator")(_like(randint_from_zero))
_random("randint_like.low_dtype", "randint_like.low_generator_dtype", "random.from")(_like(randint))
_random("random.to")(_like(randint_from_zero))


@_random("uniform.default")
def uniform(input: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """Uniform samples in [low, high). One that rounds up to `high` becomes `low`, as in PyTorch."""
    wide = torch.promote_types(input.dtype, torch.float32)
    drawn = (rand(input.shape, wide) * (high - low) + low).to(input.dtype)
    return drawn.masked_fill(drawn == high, low)


@_random("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Any, std: Any = 1) -> Tensor:
    if torch.is_tensor(std):
        aten._assert_async.msg((std >= 0).all(), "normal needs a std that is not negative")
    like = torch.broadcast_tensors(*filter(torch.is_tensor, (mean, std)))[0]
    return (randn(like.shape, like.dtype) * std + mean).to(like.dtype)


@_random("normal.float_float")
def normal_of_size(mean: float, std: float, size: Sequence[int], dtype: Any = None) -> Tensor:
    return randn(size, dtype) * std + mean


@_random("normal_functional.default")
def normal_like(input: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return normal_of_size(mean, std, input.shape, input.dtype)


@_random("exponential.default")
def exponential(input: Tensor, lambd: float = 1) -> Tensor:
    return (_positive_fraction(_bits(input.shape)).log() / -lambd).to(input.dtype)


@_random("bernoulli.default", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(input: Tensor, p: Any = None) -> Tensor:
    p = input if p is None else p
    if torch.is_tensor(p):
        aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "a probability lies outside 0 to 1")
    return (rand(input.shape, torch.float64) < p).to(input.dtype)


@_random("randperm.default", "randperm.generator")
def randperm(n: int, dtype: Any = None) -> Tensor:
    """A permutation from sorting random keys. The generator is a bijection, so no two are equal."""
    return _bits([n]).argsort().to(dtype or torch.int64)


@_random("multinomial.default")
def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    weights = input.double()
    are_valid = (weights >= 0).all() & weights.isfinite().all() & (weights.sum(-1) > 0).all()
    aten._assert_async.msg(are_valid, "multinomial needs finite weights from 0 up, and not all 0")
    if replacement or (isinstance(num_samples, int) and num_samples == 1):
        ends = weights.cumsum(-1)
        drawn = _positive_fraction(_bits([*input.shape[:-1], num_samples])) * ends[..., -1:]
        return torch.searchsorted(ends, drawn)
    return (weights / exponential(weights)).topk(num_samples).indices  # the first to arrive
