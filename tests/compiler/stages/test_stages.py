import pytest
import torch
from support import Model, check, count_kernels, randomised
from torch import nn

import stepwell
from stepwell.compiler.pipeline import PIPELINE

NAMES = ["import", *(step.run.name for step in PIPELINE if not step.precisions), "llvm", "asm"]


def classify(m, x):
    return m.head(m.drop(m.norm(m.hidden(x)).relu())).softmax(-1)


@pytest.fixture
def model():
    layers = {
        "hidden": nn.Linear(6, 9),
        "norm": nn.BatchNorm1d(9),
        "drop": nn.Dropout(),
        "head": nn.Linear(9, 4),
    }
    return randomised(Model(classify, **layers))


def test_stages_and_the_dump_agree(model, tmp_path):
    compiled = check(model, torch.randn(3, 6), dump=tmp_path / "new" / "folder")
    assert list(compiled.stages) == NAMES
    files = sorted((tmp_path / "new" / "folder").glob("[0-9]*"))
    assert [file.stem for file in files] == [f"{n:02}-{name}" for n, name in enumerate(NAMES)]
    for file, (name, text) in zip(files, compiled.stages.items(), strict=True):
        label = f"  // stage: {name}\n" if file.suffix == ".mlir" else "\n"
        assert file.read_text() == text.replace("\n", label, 1)
    assert (
        "%hidden = aten.linear %inputs.0, %hidden.weight, %hidden.bias : f32[3, 9]"
        in compiled.stages["form-linear"]
    )
    assert "stepwell_main" in compiled.stages["llvm"]
    assert "stepwell_main:" in compiled.stages["asm"]


def test_a_second_dump_replaces_only_the_first(model, tmp_path):
    (tmp_path / "01-mine.mlir").write_text("kept")
    stepwell.compile(model, torch.randn(3, 6), dump=tmp_path)
    stepwell.compile(model, torch.randn(3, 6), dump=tmp_path, disable=["form-linear"])
    assert len(list(tmp_path.glob("[0-9]*"))) == len(NAMES)
    assert (tmp_path / "01-mine.mlir").read_text() == "kept"


def test_remarks_name_the_stage_and_the_line(model):
    remarks = stepwell.compile(model, torch.randn(3, 6)).remarks
    assert {remark.stage for remark in remarks} == {
        "remove-aliases",
        "form-linear",
        "fold-batch-norm",
        "decompose-softmax",
        "select-schedules",
    }
    assert all(remark.applied for remark in remarks)
    assert {remark.source for remark in remarks} == {
        f"test_stages.py:{classify.__code__.co_firstlineno + 1}"
    }


@pytest.mark.parametrize("name", [step.run.name for step in PIPELINE if step.optional])
def test_each_optional_pass_can_be_disabled(model, name):
    assert name not in check(model, torch.randn(3, 6), disable=[name]).stages


def test_a_long_chain_compiles_in_pieces():
    def chain(x):
        for _ in range(300):
            x = (x * 1.01).tanh()
        return x

    assert 1 < count_kernels(check(chain, torch.randn(9))) < 10
