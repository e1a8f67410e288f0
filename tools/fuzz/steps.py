"""The table of steps. Each gives a line of Python on `x`, which is dropped if PyTorch refuses it.

A number from a shape goes into the line only if that axis is fixed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from cases import Kind

if TYPE_CHECKING:
    from drawing import Draw, Value

Line = Callable[["Draw", "Value"], str]
SIZES = 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 48, 65


@dataclass(frozen=True)
class Entry:
    line: Line
    kind: Kind
    only_finite: bool
    """docs/numerics.md says where NaN and infinity may spread further than in PyTorch."""


TABLE: list[Entry] = []


def step(kind: Kind, share: int = 1, only_finite: bool = False) -> Callable[[Line], Line]:
    def register(line: Line) -> Line:
        TABLE.extend([Entry(line, kind, only_finite)] * share)
        return line

    return register


# Element by element


@step(Kind.EXACT, 3)
def exact_function(d: Draw, x: Value) -> str:
    forms = "{}.relu()", "{}.abs()", "-{}", "{}.clamp(-1, 2)", "{} * 2", "{} + 1", "1 - {}", "~{}"
    return d.pick(*forms, "{} * 0.5", "{}.nan_to_num(1, 2, -2)", "{}.clone()").format(x)


@step(Kind.ROUNDS, 5)
def smooth_function(d: Draw, x: Value) -> str:
    methods = "tanh", "sigmoid", "sin", "cos", "erf", "atan", "square"
    functions = "gelu", "silu", "softplus", "elu", "hardswish", "leaky_relu", "mish", "logsigmoid"
    others = "(-{}.abs()).exp()", "({}.abs() + 1).log()", "({}.abs() + 1).rsqrt()", "{} / 3"
    forms = *(f"{{}}.{name}()" for name in methods), *(f"F.{name}({{}})" for name in functions)
    return d.pick(*forms, *others, "{} * 0.3 - 1", "F.gelu({}, approximate='tanh')").format(x)


@step(Kind.JUMPS, 2)
def jumping_function(d: Draw, x: Value) -> str:
    forms = "{}.floor()", "{}.round()", "{}.sign()", "{} > 0", "{} == 1", "{} % 3", "{} // 2"
    return d.pick(*forms, "{}.isnan()", "{}.fmod(2)", "{} >> 1", "{}.trunc()").format(x)


@step(Kind.EXACT, 6)
def arithmetic(d: Draw, x: Value) -> str:
    forms = "{} + {}", "{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "{} & {}"
    return d.pick(*forms, "{} ^ {}").format(*d.sample([x, d.partner(x)], 2))


@step(Kind.ROUNDS, 2)
def rounded_arithmetic(d: Draw, x: Value) -> str:
    forms = "{0} / ({1}.abs() + 1)", "{0}.add({1}, alpha=3)", "{0}.lerp({1}, 0.3)"
    return d.pick(*forms, "{0}.addcmul({1}, {0})").format(x, d.partner(x))


@step(Kind.JUMPS)
def comparison(d: Draw, x: Value) -> str:
    forms = "{0} < {1}", "{0} != {1}", "{0}.logical_or({1})", "torch.where({0} >= {1}, {1}, -1)"
    return d.pick(*forms).format(x, d.partner(x))


@step(Kind.EXACT, 2)
def selection(d: Draw, x: Value) -> str:
    mask = d.partner(x, torch.bool)
    return d.pick(f"torch.where({mask}, {x}, {d.partner(x)})", f"{x}.masked_fill({mask}, 2)")


@step(Kind.ROUNDS, 2)
def to_float(d: Draw, x: Value) -> str:
    return f"{x}.{d.pick('float', 'float', 'double', 'half', 'bfloat16')}()"


@step(Kind.JUMPS)
def to_whole(d: Draw, x: Value) -> str:
    dtype = d.pick("long", "int", "short", "char", "byte", "bool")
    # C leaves open what becomes of a float that the type cannot hold.
    held = ".nan_to_num().clamp(0, 100)" * x.dtype.is_floating_point
    return f"{x}{held}.{dtype}()"


# Views and moves


@step(Kind.EXACT, 5)
def permute(d: Draw, x: Value) -> str:
    return f"{x}.permute({d.sample(range(x.rank), x.rank)})" + d.pick("", "", ".contiguous()")


@step(Kind.EXACT, 4)
def reshape(d: Draw, x: Value) -> str:
    if d.chance(0.5):
        return f"{x}.flatten({(axis := d.randrange(x.rank - 1))}, {d.randrange(axis, x.rank)})"
    axis, extent = d.fixed_axis(x)
    factor = d.pick(*(n for n in range(1, 17) if extent % n == 0))
    return f"{x}.unflatten({axis}, ({factor}, {extent // factor}))"


def _cut(d: Draw, x: Value) -> str:
    def part(extent: int) -> str:
        start, stop = d.randint(-extent, extent - 1), d.randint(-extent, extent + 1)
        return d.pick(":", ":", f"{start}:", f":{stop}", f"{start}::{d.pick(2, 3)}", f"{start}")

    parts = [part(min(axis)) for axis in x.shape[: d.randint(1, x.rank)]]
    return f"{x}[{', '.join(parts)}]"


step(Kind.EXACT, 4)(_cut)


@step(Kind.EXACT, 3)
def other_view(d: Draw, x: Value) -> str:
    axis, other = d.axis(x), d.axis(x)
    counts = [d.pick(1, 2, 3) if n == axis % x.rank else -1 for n in range(x.rank + 1)]
    return d.pick(
        f"{x}.unsqueeze({axis % x.rank}).expand({counts})",
        f"{x}.unsqueeze({axis})",
        f"{x}.diagonal({d.pick(0, 1, -2)}, {axis}, {other})",
        f"{x}.unfold({axis}, {d.pick(1, 2, 3)}, {d.pick(1, 2, 3)})",
        f"{x}.split({d.pick(1, 2, 5)}, {d.fixed_axis(x)[0]})[{d.pick(0, -1)}]",
    )


@step(Kind.EXACT, 3)
def move(d: Draw, x: Value) -> str:
    return d.pick(
        f"{x}.flip({d.axis(x)})",
        f"{x}.roll({d.randint(-3, 3)}, {d.axis(x)})",
        f"{x}.repeat({[d.pick(1, 1, 2, 3) for _ in x.shape]})",
        f"{x}.repeat_interleave({d.pick(2, 3)}, {d.axis(x)})",
        f"{x}.{d.pick('tril', 'triu')}({d.randint(-2, 2)})",
        f"F.pad({x}, {[d.randint(-1, 3) for _ in range(d.pick(2, 4))]}, value={d.pick(0, 1)})",
        f"F.pad({x}, (1, 2), {d.pick('reflect', 'replicate', 'circular')!r})",
    )


@step(Kind.EXACT, 3)
def join(d: Draw, x: Value) -> str:
    parts = [x, *(d.twin(x) for _ in range(d.pick(1, 1, 2)))]
    listed = ", ".join(map(str, d.sample(parts, len(parts))))
    return f"torch.{d.pick('cat', 'cat', 'stack')}([{listed}], {d.axis(x)})"


@step(Kind.EXACT, 3)
def gather(d: Draw, x: Value) -> str:
    axis = d.randrange(x.rank)
    least = min(x.shape[axis])
    if d.chance(0.3):
        return f"{x}.gather({axis}, {d.index(x.shape, least)})"
    index = d.index([d.pick(*SIZES) for _ in range(d.pick(1, 1, 2))], least)
    return d.pick(f"{x}.index_select({axis}, {index})", f"{x}[{':, ' * axis}{index} - 1]")


@step(Kind.JUMPS)
def size_from_data(d: Draw, x: Value) -> str:
    forms = "{0}[{0} > 0]", "{0}.nonzero()", "{0}[{0}.flatten(1)[:, 0] > 0]"
    found = d.pick(*forms).format(x)
    return d.pick(found, f"torch.cat([{found}.flatten(), {x}.flatten()])[-1:]")


# Reductions


def _axes(d: Draw, x: Value) -> list[int]:
    return d.sample(range(x.rank), d.randint(1, min(x.rank, 2)))


@step(Kind.EXACT, 2)
def extremum(d: Draw, x: Value) -> str:
    if d.chance(0.3):
        return f"{x} - {x}.amax({_axes(d, x)}, True)"
    return f"{x}.{d.pick('amax', 'amin')}({_axes(d, x)}, {d.chance(0.5)})"


@step(Kind.ROUNDS, 4)
def total(d: Draw, x: Value) -> str:
    axes, keep = _axes(d, x), d.chance(0.5)
    return d.pick(
        f"{x}.{d.pick('sum', 'mean', 'logsumexp')}({axes}, {keep})",
        f"{x}.var({axes}, correction=0, keepdim={keep})",
        f"torch.linalg.vector_norm({x}, {d.pick(1, 2)}, {axes}, {keep})",
        f"{x} - {x}.mean({axes}, True)",
        f"{x}.cumsum({d.axis(x)})",
        f"{x}.sum()",
    )


@step(Kind.JUMPS, 2)
def order(d: Draw, x: Value) -> str:
    axis, part = d.axis(x), d.pick(0, 1)
    return d.pick(
        f"{x}.{d.pick('argmax', 'argmin', 'any', 'all')}({axis}, {d.chance(0.5)})",
        f"{x}.{d.pick('max', 'cummax', 'median')}({axis})[0]",
        f"{x}.sort(dim={axis}, descending={d.chance(0.5)}, stable=True)[{part}]",
        f"{x}.topk({d.randint(1, min(x.shape[axis]))}, {axis})[0]",
    )


@step(Kind.ROUNDS, 2)
def softmax(d: Draw, x: Value) -> str:
    return f"{x}.{d.pick('softmax', 'softmax', 'log_softmax')}({d.axis(x)})"


@step(Kind.ROUNDS, 3)
def norm(d: Draw, x: Value) -> str:
    axis, n = d.fixed_axis(x)
    scale, shift, mean = (d.weight([n], x.dtype) for _ in range(3))
    variance = d.weight([n], x.dtype, "positive")
    return d.pick(
        f"F.layer_norm({x}.movedim({axis}, -1), [{n}], {scale}, {shift}, 0.1)",
        f"F.rms_norm({x}.movedim({axis}, -1), [{n}], {scale}, 0.1)",
        f"F.batch_norm({x}.movedim({axis}, 1), {mean}, {variance}, {scale}, {shift})",
        f"F.group_norm({x}.movedim({axis}, 1), {d.pick(1, 2, n)}, {scale}, {shift}, 0.1)",
    )


# Products


@step(Kind.ROUNDS, 7)
def linear(d: Draw, x: Value) -> str:
    (axis, depth), features = d.fixed_axis(x), d.pick(*SIZES, 50, 96, 130)
    weight = d.weight([features, depth], x.dtype, scale=depth**-0.5)
    bias = d.pick(None, *[d.weight([features], x.dtype)] * 2)
    rows = x if axis == x.rank - 1 else f"{x}.movedim({axis}, -1)"
    return d.pick(*[f"F.linear({rows}, {weight}, {bias})"] * 4, f"{weight} @ {rows}[..., None]")


@step(Kind.ROUNDS, 3)
def product(d: Draw, x: Value) -> str:
    other = d.twin(x)
    return d.pick(f"{x} @ {other}.mT", f"{x}.mT @ {other}", f"{x}.flatten() @ {other}.flatten()")


@step(Kind.ROUNDS, 3, only_finite=True)
def attention(d: Draw, x: Value) -> str:
    keys, values = f"{d.twin(x)}.cos()", d.twin(x)
    if d.chance(0.25):
        return f"({x}.tanh() @ {keys}.mT * 0.3).softmax(-1) @ {values}"
    shape = d.pick([1, x.shape[-2]], [x.shape[-2]] * 2)
    masks = (f", {d.tensor(shape, dtype)}" for dtype in (torch.bool, x.dtype))
    mask = d.pick("", ", is_causal=True", *masks)
    return f"F.scaled_dot_product_attention({x}.tanh(), {keys}, {values}{mask})"


@step(Kind.ROUNDS, 12, only_finite=True)
def convolution(d: Draw, x: Value) -> str:
    rank, (channels,) = x.rank - 2, set(x.shape[1])
    window, options = [3] * rank, {"padding": [d.pick(0, 1, 1)] * rank}
    if d.chance(0.6):
        window = [d.pick(1, 1, 2, 3, 5) for _ in range(rank)]
        choices = {"stride": (1, 1, 2, 3), "padding": (0, 0, 1, 2), "dilation": (1, 1, 1, 2)}
        options = {name: [d.pick(*values) for _ in window] for name, values in choices.items()}
    groups = d.pick(1, 1, 1, 2, channels)
    outputs = groups * (d.pick(1, 1, 2) if groups > 2 else d.pick(*SIZES))
    is_transposed = d.chance(0.15)
    sides = [channels, outputs // groups] if is_transposed else [outputs, channels // groups]
    weight = d.weight([*sides, *window], x.dtype, scale=(2**rank * channels / groups) ** -0.5)
    bias = d.pick(None, d.weight([outputs], x.dtype))
    listed = "".join(f", {name}={value}" for name, value in options.items())
    name = f"conv{'_transpose' * is_transposed}{rank}d"
    return f"F.{name}({x}, {weight}, {bias}{listed}, groups={groups})"


@step(Kind.ROUNDS, 5, only_finite=True)
def resample(d: Draw, x: Value) -> str:
    rank, kind = abs(x.rank - 2), d.pick("max", "avg")
    window = f"{d.pick(2, 3)}, {d.pick(1, 2)}, {d.pick(0, 1)}, ceil_mode={d.chance(0.3)}"
    mode = d.pick("nearest", ("linear", "bilinear", "trilinear")[rank - 1])
    return d.pick(
        *[f"F.{kind}_pool{rank}d({x}, {window})"] * 2,
        f"F.adaptive_{kind}_pool{rank}d({x}, {d.pick(1, 2, 5)})",
        f"F.interpolate({x}, scale_factor={d.pick(2.0, 1.5, 0.5)}, mode={mode!r})",
    )


# Writes. What they write lies apart from their target, since PyTorch leaves an overlap undefined.


@step(Kind.EXACT, 7)
def write(d: Draw, x: Value) -> str:
    target = d.writable(x)
    if d.chance(0.3):
        return _cut(d, target) + d.pick(".fill_(1)", ".zero_()", ".neg_()", ".mul_(2)", ".relu_()")
    source = d.partner(target, target.dtype, apart=True)
    forms = "{0}.add_({1})", "{0}.copy_({1})", "{0}.mul_({1})", "{0}[1:].copy_({1}[:-1])"
    mask = d.partner(target, torch.bool, apart=True)
    return d.pick(*forms, "{0}.masked_fill_({2}, 1)").format(target, source, mask)


@step(Kind.ROUNDS, 3)
def scatter(d: Draw, x: Value) -> str:
    in_place = d.pick("", "_")
    target = d.writable(x) if in_place else x
    axis = d.randrange(target.rank)
    least = min(target.shape[axis])
    count = d.randint(1, least)
    shape = [count if n == axis else extent for n, extent in enumerate(target.shape)]
    source, distinct = d.tensor(shape, target.dtype), d.index([count], least, "distinct")
    return d.pick(
        f"{target}.index_copy{in_place}({axis}, {distinct}, {source})",
        f"{target}.index_add{in_place}({axis}, {d.index([count], least)}, {source})",
        f"{target}.index_fill{in_place}({axis}, {d.index([count], least)}, 1)",
        f"{target}.scatter_add{in_place}({axis}, {d.index(shape, least)}, {source})",
    )
