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
        return torch.linalg.inv(x)

    class Net(nn.Module):
        def forward(self, x):
            y = torch.special.bessel_j0(x).relu()
            z = helper(y)
            return torch.rand_like(z) + z

    message = refusal(Net(), r(4, 4))
    assert f"aten.special_bessel_j0, at {line_of(Net.forward, 'bessel')}" in message
    assert f"aten.linalg_inv_ex, at {line_of(helper, 'inv')}" in message
    assert line_of(Net.forward, "rand_like") in message
    assert "relu" not in message


def test_a_model_of_stock_layers_is_located_by_layer():
    message = refusal(nn.Sequential(nn.ReLU(), nn.FractionalMaxPool2d(2, 3)), r(1, 1, 8, 8))
    assert re.search(r"aten.fractional_max_pool2d, at pooling.py:\d+ \(in 1\)", message)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.to(torch.complex64).abs(), "the dtype complex64"),
        (
            lambda x: torch.div(x, 2, rounding_mode="floor"),
            "aten.div with the argument rounding_mode",
        ),
        (lambda x: x.view(torch.int32), "aten.view with the overload"),
        (lambda x: x[x > 0].exp(), "aten.index"),
        (lambda x: x * x.sum().item(), "aten._local_scalar_dense"),
        (lambda x: x.nonzero().sum(0), "aten.nonzero"),
        (lambda x: x.index_put([x > 0], x[:2]), "a value for each element that it selects"),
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


def test_a_failed_export_names_the_line():
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(CompileError, match=line_of(branching, "x.sum()")) as caught:
        stepwell.compile(branching, r(3))
    assert caught.value.__cause__ is not None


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
