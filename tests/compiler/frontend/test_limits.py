import sys
import traceback
from unittest.mock import patch

import pytest
import torch
from large_graphs import FORMS, example
from support import assert_equal_to_rounding, assert_stages_parse_back, check, opt, stage_file

import stepwell
from stepwell import ArtifactError, CompileError
from stepwell.compiler.frontend.capture import limits
from stepwell.compiler.stages import reading
from stepwell.lowering.kernel.memory import planning
from stepwell.runtime.artifact import container


def test_the_highest_rank(tmp_path):
    def model(x):
        y = x.permute(*reversed(range(x.ndim))).softmax(-1)
        return y.cumsum(0), y.sum(list(range(0, x.ndim, 2)))

    x = torch.randn([2, 1, 1, 2] * (limits.MOST_AXES // 4))
    check(model, x, dump=tmp_path)
    resumed = stepwell.compile(stage_file(tmp_path, "expand-math"))
    assert_equal_to_rounding(resumed(x), model(x))
    with pytest.raises(CompileError, match=r"rank 33 \(the limit is 32\), at the input x"):
        stepwell.compile(lambda x: x + 1, x[None])
    with pytest.raises(CompileError, match=r"rank 33 \(the limit is 32\), at test_limits.py"):
        stepwell.compile(lambda x: x[None].sum(), x)


def test_tracing_stops_at_the_limit():
    def endless(x):
        while True:
            rounds.append(1)
            x = x + 1

    rounds = []
    with patch.object(limits, "MOST_NODES", 50), pytest.raises(CompileError, match="than 50 nodes"):
        stepwell.compile(endless, torch.ones(1, 3), dynamic_shapes=[{0: "n"}])
    assert len(rounds) <= 50
    check(torch.relu, torch.ones(3))


def test_the_arithmetic_that_export_drops_does_not_count():
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 3, -1).reshape(x.shape[0], -1, 4) + 1

    with patch.object(limits, "MOST_NODES", 20):
        check(repeated, torch.randn(2, 5, 4), dynamic_shapes=[{0: "batch", 1: "seq"}])


def test_a_graph_past_the_limit_is_not_traced():
    module = torch.fx.symbolic_trace(lambda x: x.sin().cos().exp())
    program = torch.export.export(module, (x := torch.ones(3),))
    with patch.object(limits, "MOST_NODES", 4), patch("torch.export.export") as export:
        for model in (module, program):
            with pytest.raises(CompileError, match="more than 4 nodes"):
                stepwell.compile(model, x)
    export.assert_not_called()


def nested_branches(depth):
    opening, closing = "scf.if %c {\n" * (depth - 1), "}\n" * (depth - 1)
    return f"// {'(' * 99}\nfunc.func @f(%c: i1) {{\n{opening}{closing}func.return\n}}"


def nested_sizes(depth):
    size = "max(" * (depth - 2) + "n" + ", 3)" * (depth - 2)
    return f"graph.func @main(%x: f32[{size}]) sizes(n in 1 to 9) {{\ngraph.return %x\n}}"


@pytest.mark.parametrize("text", [nested_branches, nested_sizes])
def test_the_nesting_of_text(text):
    assert opt(stdin=text(reading.MOST_NESTING))[::2] == (0, "")
    for depth in (reading.MOST_NESTING + 1, 100_000):
        status, _, errors = opt(stdin=text(depth))
        assert status == 1 and "nested too deeply; the limit is 64 brackets" in errors
        assert len(errors) < 1000


def test_the_size_of_a_header(tmp_path):
    compiled = stepwell.compile(lambda x: (x + 1, "a" * 9000), torch.ones(1))
    compiled.save(file := tmp_path / "long.stepwell")
    with patch.object(container, "MOST_HEADER_BYTES", 9000):
        with pytest.raises(ArtifactError, match="bytes, and the limit is 9,000"):
            compiled.save(file)
        with pytest.raises(ArtifactError, match="bytes, and the limit is 9,000"):
            stepwell.load(file)
    assert stepwell.load(file)(torch.ones(1))[1] == "a" * 9000


def compile_and_count_calls(model):
    """Unlike time, the count is the same on every run. PyTorch's own calls are left out."""

    def count(frame, event, argument):
        calls[0] += "torch" not in frame.f_code.co_filename

    calls, program = [0], torch.export.export(model, (x := example(),))
    sys.settrace(count)
    try:
        compiled = stepwell.compile(program)
    finally:
        sys.settrace(None)
    with torch.no_grad():
        assert_equal_to_rounding(compiled(x), model(x))
    return calls[0]


@pytest.mark.parametrize("form", FORMS)
def test_the_work_grows_in_step_with_the_graph(form):
    with patch.object(planning, "MOST_INTERFERING", 8):
        small, large = (compile_and_count_calls(FORMS[form](nodes)) for nodes in (60, 180))
    assert large < 3.3 * small


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_tensors_that_are_set_apart_keep_their_values(is_dynamic):
    def model(x):
        parts = [(x[n:] * n).cumsum(0) for n in range(7)]
        parts.append(x[x > 0].cumsum(0)[:, None].expand(-1, 3))
        return torch.cat([part.flip(0).cumsum(1) for part in reversed(parts)])

    shapes = [{0: torch.export.Dim("n", min=9)}] if is_dynamic else None  # one variant
    with patch.object(planning, "MOST_INTERFERING", 2):
        compiled = check(model, torch.randint(-9, 9, (20, 3)), dynamic_shapes=shapes)
    x = torch.randint(-9, 9, (300 if is_dynamic else 20, 3))
    assert torch.equal(compiled(x), model(x))
    assert_stages_parse_back(compiled, ["plan-memory"])


def test_a_chain_longer_than_pythons_stack():
    def model(x):
        for _ in range(100):
            x = x.t().unsqueeze(0)[0]
        return x.as_strided((2, 2), (1, 2)) @ FORMS["chain"](300)(x)[:2]

    limit, depth = sys.getrecursionlimit(), len(list(traceback.walk_stack(None)))
    sys.setrecursionlimit(depth + 250)
    try:
        check(model, example())
    finally:
        sys.setrecursionlimit(limit)
