import re
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from small_models import net
from support import assert_close_overall, assert_equal_to_rounding, randomised, run_command

import stepwell
from stepwell.compiler.cli.main import main

command = partial(run_command, main)
SOURCE = """
import torch

def mix(x, y):
    return {"file": x * y.sum(), "half": x.bfloat16()}

def build():
    return mix, (torch.ones(2, 3), torch.ones(2).bfloat16())

def alone():
    return torch.nn.Tanh()

def broken():
    return 1 / 0

def sorts(x):
    return x if x.sum() > 0 else -x
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (model, x) = tmp_path_factory.mktemp("files"), net()
    shapes = [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), folder / "net.pt2")
    assert command("compile", folder / "net.pt2", "-o", folder / "net.stepwell").status == 0
    (folder / "parts.py").write_text(SOURCE)
    (folder / "junk.npy").write_text("1,2,3")
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "wide.npy", x.double().numpy())
    np.save(folder / "objects.npy", np.array([{}]))
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.syspath_prepend(files)


def test_an_exported_program_runs_on_npy_and_npz():
    model, x = net()
    np.savez("by_name.npz", x=x.numpy().astype(">f4"))
    np.savez("in_order.npz", x.numpy())
    for input in ("x.npy", "x=x.npy", "by_name.npz", "in_order.npz"):
        assert command("run", "net.stepwell", "-o", "y.npy", input).status == 0
        assert_equal_to_rounding(torch.from_numpy(np.load("y.npy")), model(x))
    assert command("run", "net.stepwell", "x.npy").output.startswith("output: float32[7, 5]\n[[0.")


def test_a_python_function_builds_the_model():
    result = command("compile", "parts.py:build", "--dynamic", "x=rows,_")
    assert result.output.endswith("Wrote parts.stepwell\n")
    x, y = torch.randn(5, 3), torch.tensor([1.00390625, 0.3])
    np.savez("in.npz", y=y, x=x)
    assert command("run", "parts.stepwell", "in.npz", "-o", "out.npz").status == 0
    outputs = {name: torch.from_numpy(array) for name, array in np.load("out.npz").items()}
    assert_equal_to_rounding(
        outputs, {"file": x * y.bfloat16().sum(), "half": x.bfloat16().float()}
    )
    assert "2 outputs (file, half)" in command("run", "parts.stepwell", "-o", "y.npy").errors
    assert "y: bfloat16[2]" in command("bench", "parts.stepwell", "--seconds", 0).output


def test_examples_may_come_from_files_and_the_result_may_be_for_c(files):
    result = command("compile", "parts.py:alone", "--input", "x.npy", "--c", "c", "--name", "tanh")
    assert result.status == 0
    assert {file.name for file in (files / "c").iterdir()} == {"tanh.h", "tanh.o", "tanh.weights"}
    assert "float32[7, 24]" in (files / "c/tanh.h").read_text()


def test_a_hugging_face_folder_gets_dynamic_inputs_that_suit_it():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=40, use_cache=True, **sizes)
    (model := randomised(transformers.T5ForConditionalGeneration(config))).save_pretrained("t5")
    assert command("compile", "t5/").status == 0
    ids, more = torch.randint(40, (1, 9)), torch.randint(40, (1, 3))
    inputs = {"input_ids": ids, "attention_mask": (ids > 3).long(), "decoder_input_ids": more}
    assert_close_overall(stepwell.load("t5.stepwell")(**inputs).logits, model(**inputs).logits)


def test_bench_says_what_it_timed():
    size = stepwell.load("net.stepwell")._signature.sizes[0].name
    for given, shape in [
        ([], "[1, 24]"),
        (["--size", f"{size}=9"], "[9, 24]"),
        (["x.npy"], "[7, 24]"),
    ]:
        result = command("bench", "net.stepwell", *given, "--seconds", 0, "--threads", 1)
        assert result.output.startswith(f"x: float32{shape}\n5 calls, 1 thread(s)")
        assert re.search(r"median \d+\.\d+ ms", result.output)


@pytest.mark.parametrize("name", ["compile", "run", "bench", "explain", "chat"])
def test_every_option_has_help(name):
    result = command(name, "--help")
    assert result.status == 0
    assert name in command("--help").output
    options = result.output.partition("options:")[2].split("\n\n")[0]
    assert all(re.search(r"\S\s{2,}\w", text) for text in options.split("\n  -")[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("run", "required: FILE"),
        ("run net.stepwell --fast", "unrecognized arguments: --fast"),
        ("compile net.pt2 more", "unrecognized arguments: more"),
        ("compile missing.pt2", "There is no file missing.pt2"),
        ("compile missing.onnx", "There is no file missing.onnx"),
        ("compile x.npy", "is not a .pt2 file"),
        ("compile .", "cannot be loaded as a Hugging Face model"),
        ("compile net.pt2 -o net.pt2", "would replace net.pt2"),
        ("compile net.pt2 -o no/such", "there is no folder no"),
        ("compile net.pt2 --target pentium", "Unknown target 'pentium'"),
        ("compile net.pt2 --target x86-64-v2,aarch64 --c c", "for one architecture"),
        ("compile net.pt2 --input x.npy", "brings its own examples"),
        ("compile parts.py", "Say which function"),
        ("compile missing.py:build", "There is no file missing.py"),
        ("compile parts.py:nothing", "parts.py has no nothing"),
        ("compile parts.py:alone", "gives no example inputs"),
        ("compile parts.py:broken", "parts.py:14 raised ZeroDivisionError"),
        ("compile parts.py:sorts --input x.npy", "parts.py:17"),
        ("compile parts.py:build --dynamic x", "Write it like x=batch"),
        ("compile parts.py:build --dynamic z=batch", "does not fit the example inputs"),
        ("run net.pt2 x.npy", "is not a Stepwell file"),
        ("run net.stepwell", "takes x: float32["),
        ("run net.stepwell z=x.npy", "but got z"),
        ("run net.stepwell x=x.npy x=x.npy", "x is given twice"),
        ("run net.stepwell missing.npy", "Cannot read missing.npy"),
        ("run net.stepwell junk.npy", "junk.npy is damaged"),
        ("run net.stepwell objects.npy", "file of numbers"),
        ("run net.stepwell wide.npy", "x has dtype float64"),
        ("run net.stepwell x.npy -o y.txt", "ends in .npy or .npz"),
        ("run net.stepwell x.npy --threads 0", "threads must be"),
        ("bench net.stepwell --size rows=3", "The dynamic sizes are"),
        ("bench net.stepwell --seconds nan", "Give a number from 0 up"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    status, output, errors = command(*arguments.split())
    assert (status in (1, 2), output, errors.count("\n")) == (True, "", 1)
    assert message in errors
