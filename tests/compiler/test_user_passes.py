import numpy as np
import pytest
import torch
from small_models import RELU, net
from support import assert_every_op_has_a_source, assert_matches, check
from wrong_passes import Edit, replacing
from xdsl.pattern_rewriter import op_type_rewrite_pattern
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

import stepwell
from stepwell.compiler.stages.reading import parse_listing
from stepwell.dialects.source import Source
from stepwell.dialects.tensor import DType, TensorType
from stepwell.passes import Rewrite, RewritePass, aten


def test_a_plain_xdsl_pass_runs_first_and_its_ops_get_their_lines(tmp_path):
    clamp = replacing("aten.relu", lambda op: aten.clamp(op.result.type, input=op.input, min=0), 1)
    passes = [clamp, CommonSubexpressionElimination(), Edit("graph.func", lambda *_: None)]
    compiled = check(*net(), passes=passes, dump=tmp_path)
    assert list(compiled.stages)[:5] == ["import", "edit", "cse-2", "edit-2", "remove-aliases"]
    assert "xDSL's cse is the stage cse-2" in compiled.remarks[0].message
    assert (tmp_path / "01-edit.mlir").read_text() == compiled.stages["edit"].replace(
        "\n", "  // stage: edit after import\n", 1
    )
    assert_every_op_has_a_source(compiled)
    ops = parse_listing(compiled._record.stages["edit"].listing).walk()
    assert [str(Source.of(op)) for op in ops if op.name == "aten.clamp"] == [
        f"{RELU} (in blocks.1)"
    ]


def test_a_rewrite_reads_and_adds_weights():
    class DropBias(Rewrite):
        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: aten.addmm, rewriter):
            zeros = rewriter.insert(
                self.weights.add("zeros", np.zeros_like(self.weights.of(op.input)))
            )
            rewriter.replace(
                op, aten.addmm(op.result.type, **op.arguments | {"input": zeros.result})
            )

    class DropBiases(RewritePass):
        name = "../drop biases"
        REWRITES = (DropBias,)

    model, x = net()
    compiled = stepwell.compile(model, x, passes=[DropBiases()])
    assert list(compiled.stages)[1] == "..-drop-biases"
    for layer in (model.head, *(block.fc for block in model.blocks)):
        torch.nn.init.zeros_(layer.bias)
    assert_matches(compiled, model, x)


@pytest.mark.parametrize("name", ["cse", "fold-batch-norm", "fold batch norm", "import", "asm"])
def test_a_pass_with_the_name_of_a_stage_is_refused(name):
    mine = type("Mine", (RewritePass,), {"name": name, "REWRITES": ()})
    with pytest.raises(stepwell.CompileError, match=r"Mine is named .*\nGive it another name"):
        stepwell.compile(torch.relu, torch.ones(3), passes=[mine()])


def retyped(make, dtype, *shape):
    return lambda op: make(TensorType.of(dtype, shape), input=op.input)


def move_up(op, _):
    block, anchor = op.parent, op.input.owner
    op.detach()
    block.insert_op_before(op, anchor)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([CommonSubexpressionElimination], r"Write CommonSubexpressionElimination\(\)"),
        ("cse", "instances of xDSL's ModulePass, but got 'cse'"),
        ([Edit("aten.relu", lambda *_: 1 / 0)], "The pass edit failed: ZeroDivisionError"),
        ([Edit("aten.relu", move_up)], "faulty aten.relu at .*used before it is defined"),
        (
            [replacing("aten.relu", retyped(aten.abs, DType.f32, 4))],
            r"The pass edit left a faulty aten.abs at test_user_passes.py:\d+: .*broadcast",
        ),
        ([replacing("aten.relu", retyped(aten.abs, DType.f64, 3))], "changed what the model"),
        (
            [replacing("aten.relu", lambda op: aten.mean(op.result.type, input=op.input))],
            r"aten.mean at \S+ is faulty: .*shape \[3\], but PyTorch gives \[\]",
        ),
    ],
)
def test_a_bad_pass_is_named(passes, message):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(lambda x: x.neg().relu(), torch.randn(3), passes=passes)
