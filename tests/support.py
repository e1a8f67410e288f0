"""What the tests share: small models, and the comparison with eager PyTorch."""

import copy
import io
import re
from collections import namedtuple
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from xdsl.parser import Parser

import stepwell
from stepwell.abi import FAULT_WORDS
from stepwell.compiler.cli import opt as stepwell_opt
from stepwell.compiler.stages.listing import print_module
from stepwell.dialects.source import sources_in
from stepwell.lowering.compilation import Compilation

INF, NAN = float("inf"), float("nan")
HALVES = torch.float16, torch.bfloat16


class Model(nn.Module):
    """`Model(lambda m, x: m.fc(x), fc=nn.Linear(...))`, in eval mode. Tensors become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def randomised(model):
    """Default statistics, scales and biases are ones and zeros, which hide mistakes."""
    for module in model.modules():
        is_norm = "Norm" in type(module).__name__
        if is_norm and getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_()
            module.running_var.uniform_(0.3, 3.0)
        if is_norm and getattr(module, "weight", None) is not None:
            nn.init.uniform_(module.weight, 0.5, 1.5)
        if isinstance(getattr(module, "bias", None), torch.Tensor):
            nn.init.normal_(module.bias, std=0.3)
    return model.eval()


def in_sweep(*values):
    """A case that only `make sweep` runs, since a quick one is much like it."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def stage_file(folder, stage):
    """By its name, since each new pass shifts the numbers."""
    (file,) = folder.glob(f"??-{stage}.mlir")
    return file


def assert_matches(compiled, model, *args, **kwargs):
    with torch.no_grad():
        expected = model(*args, **kwargs)
    actual = compiled(*args, **kwargs)
    assert type(actual) is type(expected)
    assert_equal_to_rounding(actual, expected)


def check(model, *args, **options):
    """Compile, compare with eager on the examples, and return the compiled function."""
    compiled = stepwell.compile(model, args, **options)
    assert_matches(compiled, model, *args)
    return compiled


def assert_equal_to_rounding(actual, expected):
    """Half types are rounded after every op, so they get two roundings of the largest value."""
    leaves, structure = pytree.tree_flatten(expected)
    assert pytree.tree_structure(actual) == structure
    for ours, theirs in zip(pytree.tree_leaves(actual), leaves, strict=True):
        rtol, atol = 1e-5, 2e-5
        if getattr(theirs, "dtype", None) in HALVES and theirs.numel():
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
            rtol, atol = 0, 2 * torch.finfo(theirs.dtype).eps * largest
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def assert_close_overall(actual, expected):
    """For whole models: within 1e-4 of each output's largest value."""
    assert type(actual) is type(expected)
    for ours, theirs in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-4 * float(theirs.detach().abs().max())
        )


def check_effects(model, *args, calls=3, **options):
    """Like `check`, for a model that writes: each call must leave its inputs as eager does."""
    reference, untouched = copy.deepcopy(model), copy.deepcopy(model)
    compiled = stepwell.compile(model, args, **options)
    for _ in range(calls):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            assert_equal_to_rounding((compiled(*ours), ours), (reference(*theirs), theirs))
    if isinstance(model, nn.Module):
        torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    return compiled


def check_on_and_off(name, model, *args, **options):
    """Compare with eager, with and without one pass. Returns the function that has it."""
    check(model, *args, disable=[name], **options)
    return check(model, *args, **options)


def remarks_of(compiled, stage, applied):
    return [r.message for r in compiled.remarks if (r.stage, r.applied) == (stage, applied)]


def ops_in(compiled, stage):
    return re.findall(r"= aten\.(\w+)", compiled.stages[stage])


def parse(text, compilation=None):
    module = Parser(compilation or Compilation(), text).parse_module()
    module.verify()
    return module


Run = namedtuple("Run", "status output errors")


def run_command(main, *arguments, stdin=""):
    """In this process, since a new one takes seconds to import the compiler."""
    piped = io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
    with (
        patch("sys.stdin", piped),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return Run(status, output.getvalue(), errors.getvalue())


opt = partial(run_command, stepwell_opt.main)


def assert_every_op_has_a_source(compiled):
    for stage in compiled._record.stages.values():
        lines = zip(stage.listing.text.split("\n"), stage.listing.locations, strict=False)
        for line, location in list(lines)[1:-1]:
            assert [source for source in sources_in(location) if source.line], (stage.name, line)


def assert_stages_parse_back(compiled, names=None):
    names = names or [name for name in compiled.stages if name not in ("llvm", "asm")]
    assert names
    for text in dict.fromkeys(compiled.stages[name] for name in names):
        assert print_module(parse(text)) == text


def rows_in_last_call(compiled):
    """The number of tokens that skip-padding has left."""
    place = FAULT_WORDS + compiled._build.data_sizes.index("?tokens")
    return compiled._idle[-1].report[place]


def count_kernels(compiled):
    return compiled.stages["plan-memory"].count("kernel.map")


def file_behind(array):
    """The file that this process has mapped at the array's address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *fields = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < end:
            return "".join(fields[4:])
