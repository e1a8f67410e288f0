"""Each form of `kernel.dot`, written into a stage by hand, against NumPy."""

import numpy as np
import pytest
import torch
from support import parse

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.compiler.inspect.reference.graph import Evaluator
from stepwell.compiler.stages.array_files import write_arrays
from stepwell.compiler.stages.dump import WEIGHTS
from stepwell.dialects.graph import FuncOp
from stepwell.dialects.index import Var
from stepwell.lowering.target.cpu import NAMED_TARGETS
from stepwell.uint4 import UINT4

RUNNABLE = [None, *(name for name, x in NAMED_TARGETS.items() if not needs_of(x).missing())]
RANGES = {"u4": (0, 15), "u7": (0, 127), "u8": (0, 255), "i8": (-128, 127)}
COLUMNS = 70
STAGE = """
graph.func @main(%input: {input}[rows, {depth}]) sizes(rows in 1 to inf) {{
  {weights}
  %x = kernel.map (%i < rows, %k < {depth}) -> {lhs} {{
    %0 = kernel.load %input[%i, %k]
    kernel.yield %0
  }}
  %y = kernel.map (%i < rows, %j < 70) -> {sums} {{
    %0 = kernel.dot (%k < {depth}) {{
      %1 = kernel.load %x[%i, %k]
      {rhs}
      kernel.yield %1, %w{more}
    }}
    kernel.yield %0
  }}
  graph.return %y
}}
"""
DEQUANTISED = """
      %2 = kernel.load %codes[%j, %k]
      %3 = kernel.load %steps[%j, div(%k, {group})]
      %4 = kernel.load %lows[%j, div(%k, {group})]
      %w = kernel.dequantise %2, %3, %4
"""


def numbers(random, dtype, *shape):
    """A third of the integers are at each end of their range, where sums would saturate."""
    if dtype == "f32":
        return random.standard_normal(shape, np.float32)
    low, high = RANGES[dtype]
    spread = random.integers(2 * low - high, 2 * high - low, shape).clip(low, high)
    return spread.astype(np.int8 if low else np.uint8)


def check(folder, target, lhs, rhs, weights, expected, more="", added=0):
    depth, input = expected.shape[1], "u8" if lhs == "u7" else lhs
    random, dtype = np.random.default_rng(1), "f32" if lhs == "f32" or more else "i32"
    example = torch.from_numpy(numbers(random, input, 2, depth))
    stepwell.compile(lambda x: x.clone(), example, None, [{0: "rows"}], dump=folder, target=target)
    arrays = {name: x.view(UINT4) if type == "u4" else x for name, (type, x) in weights.items()}
    write_arrays(folder / WEIGHTS, arrays)
    lines = (
        f'%{name} = graph.weight "{name}" : {type}{list(x.shape)}'
        for name, (type, x) in weights.items()
    )
    text = STAGE.format(
        input=input, lhs=lhs, rhs=rhs, depth=depth, sums=dtype, more=more, weights="\n".join(lines)
    )
    (file := folder / "fuse-bands.mlir").write_text(text)
    compiled = stepwell.compile(file, target=target)
    for rows in (1, 2, 13):
        right = (x := numbers(random, lhs, rows, depth)).astype(np.float64) @ expected.T + added
        error = 1e-6 * np.abs(right).max() if lhs == "f32" else 0
        np.testing.assert_allclose(compiled(x), right, rtol=0, atol=error)
    evaluator = Evaluator(arrays, {Var("rows", is_size=True): rows})
    np.testing.assert_allclose(*evaluator.run(FuncOp.of(parse(text)), [x]), right, 0, error)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("lhs", "rhs"), [("i8", "i8"), ("i8", "u8"), ("u8", "i8"), ("u7", "i8")])
def test_sums_of_bytes_are_exact(lhs, rhs, target, tmp_path):
    codes = numbers(np.random.default_rng(0), rhs, COLUMNS, 4500)
    codes = codes.clip(-127) if lhs == rhs else codes
    load = "%w = kernel.load %codes[%j, %k]"
    check(tmp_path, target, lhs, load, {"codes": (rhs, codes)}, codes)


def test_a_scale_and_an_offset_may_be_loaded_as_in_dumps_of_version_1(tmp_path):
    codes = numbers(np.random.default_rng(0), "u8", COLUMNS, 128)
    weights = {"codes": ("u8", codes), "scale": ("f32", np.float32([4]))}
    weights["offset"] = "i32", np.int32([-77])
    loads = "%w = kernel.load %codes[%j, %k] %s = kernel.load %scale[0] %o = kernel.load %offset[0]"
    check(tmp_path, None, "i8", loads, weights, 4.0 * codes, more=", %s, %o", added=4 * -77)


@pytest.mark.parametrize(
    ("lhs", "stored", "low", "depth", "group", "target"),
    [
        ("f32", "u4", "f32", 2080, 32, None),
        ("f32", "u4", "f32", 24, 8, RUNNABLE[1]),
        ("f32", "i8", "f32", 1100, 1100, None),
        ("f32", "u8", "f32", 96, 48, RUNNABLE[-2]),
        ("i8", "u4", "u8", 4800, 32, None),
        ("i8", "u4", "i8", 192, 64, RUNNABLE[-2]),
    ],
)
def test_compressed_weights_are_expanded(lhs, stored, low, depth, group, target, tmp_path):
    random, groups = np.random.default_rng(0), (COLUMNS, depth // group)
    codes, steps = numbers(random, stored, COLUMNS, depth), numbers(random, "f32", *groups)
    lows = numbers(random, "f32", *groups)
    if low != "f32":
        steps, (least, most) = random.integers(0, 17, groups, np.uint8), RANGES[low]
        lows = random.integers(least + 1, most - 15 * steps.astype(int) + 1)
        lows = lows.astype(np.int8 if least else np.uint8)
    weights = {"codes": (stored, codes), "lows": (low, lows)}
    weights["steps"] = "f32" if low == "f32" else "u8", steps
    expected = codes * steps.repeat(group, 1).astype(np.float64) + lows.repeat(group, 1)
    check(tmp_path, target, lhs, DEQUANTISED.format(group=group), weights, expected)
