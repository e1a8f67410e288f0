import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from support import check
from torch import nn

import stepwell
from stepwell import CompileError

r = torch.randn


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return (
        f"test_compile_errors.py:{first + next(n for n, line in enumerate(lines) if text in line)}"
    )


def refusal(model, *args, **options):
    with pytest.raises(CompileError) as caught:
        stepwell.compile(model, args, **options)
    return str(caught.value)


def test_one_error_lists_every_unsupported_operator_with_its_line():
    def helper(x):
        return torch.linalg.matrix_exp(x)

    class Net(nn.Module):
        def forward(self, x):
            y = torch.special.airy_ai(x).relu()
            z = helper(y)
            return torch.poisson(z) + z

    message = refusal(Net(), r(4, 4))
    assert f"aten.special_airy_ai, at {line_of(Net.forward, 'airy')}" in message
    assert f"aten.linalg_matrix_exp, at {line_of(helper, 'matrix_exp')}" in message
    assert line_of(Net.forward, "poisson") in message
    assert "relu" not in message


def test_a_model_of_stock_layers_is_located_by_layer():
    message = refusal(nn.Sequential(nn.ReLU(), nn.FractionalMaxPool2d(2, 3)), r(1, 1, 8, 8))
    assert re.search(r"aten.fractional_max_pool2d, at pooling.py:\d+ \(in 1\)", message)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.to(torch.complex64), "the dtype complex64"),
        (lambda x: (x * 1j).sin().real, "aten.sin with complex numbers"),
        (lambda x: x.to(torch.uint16), "the dtype uint16"),
        (lambda x: x.half().nextafter(x.half()), "aten.nextafter with a half type"),
        (lambda x: x.add(x, alpha=x[0].item()), "an argument alpha that is"),
    ],
)
def test_unsupported_forms(function, expected):
    assert expected in refusal(function, r(4))


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.AlphaDropout(), nn.Dropout1d()]
)
@pytest.mark.parametrize("form", ["module", "closure", "exported", "decomposed"])
def test_training_mode_is_refused(layer, form):
    if form == "decomposed" and not isinstance(layer, nn.Dropout | nn.BatchNorm1d):
        form = "exported"
    model, x = nn.Sequential(nn.Linear(4, 4), layer).train(), r(3, 4)
    forms = {
        "module": lambda: model,
        "closure": lambda: lambda x: model(x),
        "exported": lambda: torch.export.export(model, (x,)),
        "decomposed": lambda: torch.export.export(model, (x,)).run_decompositions(),
    }
    assert ".eval()" in refusal(forms[form](), x)


def test_functional_dropout_counts_only_while_it_drops():
    assert ".eval()" in refusal(lambda x: F.dropout(x), r(4))
    assert ".eval()" in refusal(
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), r(1, 2, 4, 4)
    )
    check(lambda x: F.dropout(x, training=False), r(4))
    check(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)).train(), r(4))


def branching(x):
    return x if x.sum() > 0 else -x


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


def mismatched(x):
    return x @ x[:2]


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (branching, "torch.cond"),
        (through_numpy, "follow NumPy"),
        (mismatched, "runs on these examples"),
    ],
)
def test_a_failed_export_names_the_line_and_a_remedy(function, remedy, capfd):
    with pytest.raises(CompileError, match=line_of(function, "return")) as caught:
        stepwell.compile(function, r(3))
    assert str(caught.value).startswith("torch.export could not")
    assert remedy in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 5
    assert caught.value.__cause__ is not None
    assert capfd.readouterr().err == ""


def test_the_line_that_fixes_a_dynamic_size_is_named():
    def average(x):
        total = x.sum()
        return total / len(x)

    message = refusal(average, r(3), dynamic_shapes=[["n"]])
    assert line_of(average, "len(x)") in message
    assert "Use .shape" in message


def test_lines_are_found_in_a_model_with_recurrent_layers():
    layer = nn.GRU(3, 3)

    def model(x):
        return torch.special.airy_ai(layer(x)[0])

    assert line_of(model, "airy_ai") in refusal(model, r(2, 3))


def test_as_strided_needs_an_input_that_is_no_view():
    def windows(x):
        return x.as_strided((2, 2), (1, 1), 1)

    assert "Pass a contiguous copy" in refusal(windows, r(9)[2:])
    with pytest.raises(stepwell.InputError, match="Pass a contiguous copy"):
        check(windows, r(7))(r(9)[2:])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threads": 0}, "threads must be"),
        ({"threads": "2"}, "threads must be"),
        ({"target": "avx"}, "x86-64-v3"),
        ({"precision": "f8"}, "precision 'f8'"),
        ({"disable": ["fold-bn"]}, "fold-batch-norm"),
        ({"disable": ["plan-memory"]}, "Cannot disable"),
        ({"dump": __file__}, "Cannot write the stages"),
        ({"dump": True}, "path of a folder"),
        ({"dynamic_shapes": "batch"}, "one entry for each input"),
        ({"kwargs": [1]}, "named ones in kwargs"),
    ],
)
def test_bad_options(options, expected):
    assert expected in refusal(torch.relu, r(3), **options)


def test_bad_models(tmp_path):
    assert "Cannot compile a dict" in refusal({})
    assert "do not fit the model" in refusal(nn.ReLU())
    assert "no file" in refusal(tmp_path / "missing.pt2")
    (tmp_path / "text.pt2").write_text("hello")
    assert "not a .pt2 file" in refusal(tmp_path / "text.pt2")
    torch.save({}, tmp_path / "checkpoint.pt2")
    assert "could not read" in refusal(tmp_path / "checkpoint.pt2")
