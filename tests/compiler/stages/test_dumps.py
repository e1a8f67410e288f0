"""A dumped stage, edited or not, compiles on to a function."""

import json
import platform
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import BATCH, FC, NORM, hostile_net, net
from support import Model, assert_equal_to_rounding, assert_matches, check, stage_file

import stepwell
from stepwell.compiler.stages.dump import MANIFEST, SOURCES, WEIGHTS, WeightFile
from stepwell.compiler.stages.migrations import upgraded
from stepwell.lowering.compilation import Weights
from stepwell.lowering.target.cpu import NAMED_TARGETS


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, (model, x) = tmp_path_factory.mktemp("dump"), net()
    return model, check(model, x, dynamic_shapes=BATCH, dump=folder), folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[2], tmp_path / "dump")


def stage(folder, name, old="", new=""):
    file = stage_file(folder, name)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return file


@pytest.mark.parametrize(
    "name",
    [
        "import",
        "fold-batch-norm",
        "fuse-elementwise",
        "select-schedules",
        "pack-operands",
        "plan-memory",
        "lower-to-loops",
    ],
)
def test_an_unedited_stage_gives_the_same_function(name, original, folder):
    _, compiled, _ = original
    resumed, x = stepwell.compile(stage(folder, name)), torch.randn(9, 24)
    assert torch.equal(resumed(x), compiled(x))
    later = list(compiled.stages)[list(compiled.stages).index(name) + 1 :]
    assert list(resumed.stages)[-len(later) :] == later
    assert resumed.stages["llvm"] == compiled.stages["llvm"]


def test_an_edit_takes_effect(original, folder):
    model, x = original[0], torch.randn(3, 24)
    edited = stepwell.compile(file := stage(folder, "fold-batch-norm", "aten.relu", "aten.tanh"))
    hidden = x
    for block in model.blocks:
        hidden = block.norm(block.fc(hidden)).tanh()
    assert_equal_to_rounding(edited(x), model.head(hidden).softmax(-1).detach())
    sources = [source.file_and_line for source in edited._record.kernels[0].sources]
    assert sources == [FC, NORM, f"{file.name}:6"]  # only the edited line has lost its source
    with pytest.raises(stepwell.Error, match="compiled from a stage"):
        edited.verify(x)


def test_an_aten_op_may_be_put_among_kernels(original, folder):
    model, x = original[0], torch.randn(3, 24)
    product = '%w = graph.weight "head.bias" : f32[5]\n%y = aten.mul %softmax, %w : f32[batch, 5]'
    edited = stepwell.compile(
        stage(folder, "fuse-bands", "graph.return %softmax", f"{product}\ngraph.return %y")
    )
    assert_equal_to_rounding(edited(x), (model(x) * model.head.bias).detach())


def test_a_copy_may_return_an_intermediate(original, folder):
    model, x = original[0], torch.randn(3, 24)
    file = stage(folder, "fuse-rows", "graph.return %softmax", "graph.return %relu, %softmax")
    edited = stepwell.compile(mine := file.rename(folder / "mine.mlir"))
    assert_equal_to_rounding(edited(x), (model.blocks[0](x).detach(), model(x).detach()))
    assert "fuse-attention" in edited.stages and "fuse-rows" not in edited.stages
    mine.write_text(mine.read_text().replace("// stage: fuse-rows", ""))
    assert "optional passes are skipped" in stepwell.compile(mine).remarks[0].message


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("import", "aten.relu", "aten.rely", r"import.mlir:\d+:\d+: Operation aten.rely is not"),
        ("import", '"head.bias"', '"bias"', r":\d+:5: the dump has no weight called 'bias'"),
        ("import", '"head.bias"', '"head.weight"', r"stored as f32\[5, 24\]"),
        ("import", "batch in 1 to inf", "batch in 1 to 9", ":2:3: the inputs and their sizes must"),
        (
            "import",
            "aten.relu %norm :",
            "aten.mean %norm :",
            r"aten.mean at 00-import.mlir:\d+ .*PyTorch gives \[\]",
        ),
        ("plan-memory", "return %softmax", "return %head", r"result 0 is not in output\[0\]"),
        ("plan-memory", "in arena[0]", "in arena[batch * 999]", "does not fit in arena"),
        ("plan-memory", " in arena[0]", "", "has no allocation"),
        ("fuse-rows", "%x[%i0, %k]", "%x[%i0, %k + 1]", r":\d+:9: the index reaches 24 in an axis"),
        ("fuse-rows", "%x[%i0, %k]", "%x[%i0 + 1, %k]", "reaches batch in an axis of batch"),
        ("fuse-rows", "(%k < 24)", "(%k < n)", "the size n is not declared"),
        ("expand-math", "@main", "@other", "needs the functions @main and @measure"),
    ],
)
def test_a_bad_edit_is_refused(name, old, new, message, folder):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(stage(folder, name, old, new))


def test_what_a_stage_cannot_be_compiled_with(folder, tmp_path):
    file = stage(folder, "pack-operands")
    for options, message in [
        ({"dump": folder}, "would replace"),
        ({"dynamic_shapes": BATCH}, "brings its own"),
        ({"target": "x86-64-v2"}, "laid out for vectors of"),
    ]:
        with pytest.raises(stepwell.CompileError, match=message):
            stepwell.compile(file, **options)
    with pytest.raises(stepwell.CompileError, match=f"no {MANIFEST}"):
        stepwell.compile(shutil.copy(file, tmp_path))
    with pytest.raises(stepwell.CompileError, match="There is no file"):
        stepwell.compile(folder / "absent.mlir")


@pytest.mark.parametrize("name", [MANIFEST, SOURCES, WEIGHTS])
def test_a_damaged_dump_is_refused(name, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(stepwell.CompileError, match="Dump the model again"):
        stepwell.compile(stage(folder, "import"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the dump is for x86-64")
@pytest.mark.parametrize(
    "name", ["import", "use-winograd", "pack-operands", "plan-memory", "expand-math"]
)
def test_a_dump_of_version_1_still_compiles(name, tmp_path):
    """The archive holds a folder that the first release wrote. It is never written again."""
    shutil.unpack_archive(Path(__file__).with_name("dump-version-1.tar.xz"), tmp_path)
    w = {key: torch.tensor(x) for key, x in np.load(tmp_path / WEIGHTS).items()}
    compiled, total = stepwell.compile(stage_file(tmp_path, name)), w["total"]
    for batch in (1, 3):
        x = torch.randn(batch, 16, 24, 24)
        hidden = F.conv2d(x, w["conv.weight"], w["conv.bias"], padding=1).relu().mean((2, 3))
        y = F.linear(hidden, w["head.weight"], w["head.bias"]).softmax(-1)
        total = total + y.sum(0)
        assert_equal_to_rounding(compiled(x), (y, total * 2))


def test_the_words_of_version_1_are_renamed_outside_strings():
    old = '''found_sizes = ["kernel.attend"] %kernel.attend = kernel.attend safe
        native.dot "i8" %a, native.dot "bf16" "native.dot \\"u8\\""'''
    new = '''data_sizes = ["kernel.attend"] %kernel.attend = kernel.attention safe
        native.dot "avx2.i8" %a, native.dot "portable.bf16" "native.dot \\"u8\\""'''
    assert [upgraded(x, NAMED_TARGETS["x86-64-v3"]) for x in (old, new)] == [new, new]


def test_a_newer_dump_is_refused(folder):
    (folder / MANIFEST).write_text(json.dumps({"version": 3}))
    with pytest.raises(stepwell.CompileError, match="newer"):
        stepwell.compile(stage(folder, "import"))


Pair = namedtuple("Pair", "total count")


def test_containers_writes_and_state_survive(tmp_path):
    def body(m, parts, scale):
        m.seen.add_(parts["a"].sum())
        parts["b"][0].mul_(scale)
        return {"pair": Pair(m.seen + 0, parts["a"].shape[0]), "rest": [m.halves + 1, None]}

    def call(function):
        parts = {"a": torch.arange(4.0), "b": [torch.ones(2)]}
        return function(parts, 2.5), parts

    model = Model(body, seen=torch.zeros(()), halves=torch.randn(3).bfloat16())
    compiled = stepwell.compile(model, call(lambda *args: args)[0], dump=tmp_path)
    resumed = stepwell.compile(stage(tmp_path, "lower-to-kernels"))
    for _ in range(2):
        ours, theirs = call(resumed), call(compiled)
        assert repr(ours) == repr(theirs)
    assert ours[0]["pair"].total == 12
    assert ours[1]["b"][0].tolist() == [2.5, 2.5]


def test_an_axis_that_follows_from_another_survives(tmp_path):
    def model(x, y):
        return x[: x.shape[0] // 2] + y

    shapes = [{0: "n"}, {0: "n // 2"}]
    check(model, torch.randn(8), torch.randn(4), dynamic_shapes=shapes, dump=tmp_path)
    assert_matches(
        stepwell.compile(stage(tmp_path, "import")), model, torch.randn(6), torch.randn(3)
    )


@pytest.mark.parametrize("name", ["import", "expand-math"])
def test_names_from_the_model_stay_text(name, tmp_path):
    model, x = hostile_net()
    check(model, x, dump=tmp_path)
    assert_matches(stepwell.compile(stage(tmp_path, name)), model, x)
    assert all(path.parent == tmp_path for path in tmp_path.rglob("*"))


def test_a_name_in_a_dump_keeps_its_value(tmp_path):
    weights = Weights()
    weights.saved = WeightFile(tmp_path / WEIGHTS)
    weights.saved.add({"w": np.zeros(3), "W": np.ones(3)})
    assert [weights.store("w", np.zeros(3)), weights.store("W", np.zeros(3))] == ["w", "W.2"]
    assert np.load(tmp_path / WEIGHTS)["W"].tolist() == [1, 1, 1]
