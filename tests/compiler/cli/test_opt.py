import random
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from small_models import BATCH, FC, hostile_net, net
from support import assert_matches, check, in_sweep, opt, stage_file

import stepwell
from stepwell.compiler.pipeline import PIPELINE

GOOD = """graph.func @main(%x: f32[2]) {
  %y = aten.alias %x : f32[2]
  graph.return %y
}
"""


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    check(*net(), dynamic_shapes=BATCH, dump=(folder := tmp_path_factory.mktemp("dump")))
    return folder


def test_each_pass_turns_a_stage_into_the_next(dump):
    for before, after in pairwise(sorted(dump.glob("*.mlir"))):
        assert opt(before, "-p", after.stem[3:]) == (0, after.read_text(), "")


def test_standard_input_and_the_ir_between_passes(dump):
    first, second, third = (next(dump.glob(f"0{n}-*")).read_text() for n in (0, 2, 3))
    run = opt("-p", "form-linear, fold-batch-norm", "--print-between-passes", stdin=first)
    between = second.replace("// stage: form-linear", "")
    assert run.output.split() == f"IR after form-linear: {between} {third}".split()
    assert "stand-ins" in run.errors
    assert opt("-p", "form-linear", "--dump", dump, stdin=first) == (0, second, "")


def test_an_output_in_the_dump_compiles(dump, tmp_path):
    """Its folded weights are new, and must not be taken for the dump's of the same name."""
    (model, x), folder = net(), shutil.copytree(dump, tmp_path / "dump")
    edited = (folder / "00-import.mlir").read_text().replace("eps = 1.0e-05", "eps = 0.5")
    (file := folder / "mine.mlir").write_text(edited)
    assert opt(file, "-p", "form-linear,fold-batch-norm", "-o", file) == (0, "", "")
    assert_matches(stepwell.compile(folder / "03-fold-batch-norm.mlir"), model, x)
    for block in model.blocks:
        block.norm.eps = 0.5
    assert_matches(stepwell.compile(file), model, x)


def test_ops_know_their_python_lines_at_every_stage(dump):
    for stage in dump.glob("*.mlir"):
        output = opt(
            "--dump", dump, "--print-debuginfo", stdin=f"// mine\n{stage.read_text()}"
        ).output
        assert '"blocks.1.fc"("addmm_1"(' in output and "<stdin>" not in output
    remarks = opt(dump / "00-import.mlir", "-p", "form-linear", "--remarks").output
    assert f"{FC}: form-linear applied: blocks.1.fc: " in remarks


def test_passes_out_of_order_are_refused(dump):
    for stage, passes, message in [
        ("pack-operands", "fold-views", "fold-views cannot run after pack-operands"),
        ("expand-math", "form-linear", "there is no graph.func at this level"),
        ("lower-to-kernels", "plan-memory,lower-to-loops", "pack-operands runs first"),
    ]:
        assert message in opt(stage_file(dump, stage), "-p", passes).errors


def test_help_has_a_line_for_each_pass():
    lines = [line.split() for line in opt("--help").output.splitlines()]
    assert all([step.name, *step.summary.split()] in lines for step in PIPELINE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aten.alias", "aten.nothing", "2:21: Operation aten.nothing is not registered"),
        ("alias %x", "alias %z", "2:19: this value is used before it is defined"),
        (": f32[2]\n", ": f32[3]\n", r"2:3: aten.alias: expected the shape [2], found [3]"),
        (": f32[2]\n", ": f31[2]\n", "2:24: "),
        ("  graph.return %y\n", "", "2:3: Operation aten.alias terminates block"),
        ("}\n", "", "4:1: "),
        (GOOD, "\n", "1:1: this is empty"),
        ("aten.alias %x : f32[2]", "aten.alias \udcff", "2:19: this is not UTF-8"),
        ("}\n", "}\n" + GOOD, "1:1: a stage holds one graph.func"),
    ],
)
def test_malformed_ir_gets_a_line_and_a_column(old, new, message):
    run = opt(stdin=GOOD.replace(old, new).encode(errors="surrogateescape"))
    assert (run.status, run.output) == (1, "")
    assert run.errors.startswith(f"stepwell-opt: <stdin>:{message}")


def test_each_part_stands_alone_and_counts_lines_from_the_top():
    parts = [GOOD, GOOD.replace("%x :", "%z :"), GOOD]
    run = opt("--split-input-file", "-p", "remove-aliases", stdin="// -----\n".join(parts))
    assert ["graph.return %x" in part for part in run.output.split("// -----")] == [
        True,
        False,
        True,
    ]
    assert (run.status, run.errors.split()[1]) == (1, "<stdin>:7:19:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "fold-linear"], "--help` lists the passes"),
        (["-p", "cse{"], "--help` lists the passes"),
        (["-p", "cse{a=1}"], "--help` lists the passes"),
        (["-p", "lower-to-loops"], "lower-to-loops cannot take this IR"),
        (["-p", "plan-memory"], "this tensor has no allocation"),
        (["absent.mlir"], "Cannot read absent.mlir"),
        (["23-llvm.ll"], "no xDSL stage"),
        (["--dump", "absent"], "There is no stepwell-dump.json"),
        (["-o", "absent/out.mlir"], "there is no folder"),
    ],
)
def test_bad_arguments(arguments, message):
    run = opt(*arguments, stdin=GOOD)
    assert run.status == 1
    assert message in run.errors


def test_a_failure_leaves_the_output_as_it_was(tmp_path):
    (file := tmp_path / "mine.mlir").write_text(broken := GOOD.replace("alias", "alia"))
    assert opt(file, "-o", file).status == 1
    assert file.read_text() == broken


def test_names_from_the_model_stay_text(tmp_path):
    check(*hostile_net(), dump=tmp_path)
    text = stage_file(tmp_path, "form-linear").read_text()
    run = opt(tmp_path / "00-import.mlir", "--split-input-file", "--remarks", "-p", "form-linear")
    assert opt(stdin=run.output).output == text
    located = GOOD.replace(": f32[2]\n", ': f32[2] loc("\\C3\\A9"("a.py":3:0))\n')
    assert 'loc("\\C3\\A9"("a.py":3:0))' in opt("--print-debuginfo", stdin=located).output


@pytest.mark.parametrize("seed", [*range(3), *map(in_sweep, range(3, 100))])
def test_mangled_ir_is_read_or_refused_with_its_place(seed, dump):
    rng = random.Random(seed)
    for name in ("import", "plan-memory") * 15:
        tokens = re.findall(r"[%\w.]+|\s+|.", stage_file(dump, name).read_text())
        tokens[rng.randrange(len(tokens))] = rng.choice(["", "-1", rng.choice(tokens)])
        run = opt(stdin="".join(tokens))
        assert run.status == 0 or re.match(r"stepwell-opt: <stdin>:\d+:\d+: \S", run.errors)


def test_the_installed_command_runs_without_torch():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("stepwell-opt")]
    run = subprocess.run(
        [*command, "-p", "remove-aliases"], input=GOOD, capture_output=True, text=True
    )
    assert "graph.return %x" in run.stdout
    assert re.search(r"\| +xdsl$", run.stderr, re.M)
    assert not re.search(r"\| +torch$", run.stderr, re.M)
