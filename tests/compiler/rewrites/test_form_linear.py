import pytest
import torch
import torch.nn.functional as F
from support import HALVES, NAN, Model, assert_matches, check, check_on_and_off, ops_in, remarks_of
from torch import nn

r = torch.randn
PASS = "form-linear"


def formed(model, *args, **options):
    return ops_in(check_on_and_off(PASS, model, *args, **options), PASS)


@pytest.mark.parametrize("rows", [(), (3,), (2, 3), (2, 1, 3), (2, 3, 2, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_every_rank_becomes_one_op(rows, bias):
    assert formed(nn.Linear(5, 7, bias), r(*rows, 5)) == ["linear"]


@pytest.mark.parametrize("disable", [[], ["remove-aliases"]])
def test_non_contiguous_inputs(disable):
    model = Model(
        lambda m, x: (m.fc(x.transpose(0, 1)), m.fc(x[:, ::2]), m.fc(x.permute(2, 1, 0)[..., :5])),
        fc=nn.Linear(5, 7),
    )
    ops = ops_in(check(model, r(6, 3, 5), disable=disable), PASS)
    assert ops.count("linear") == 3
    assert not {"mm", "bmm", "addmm", "add", "expand"} & set(ops)


BIASES = {
    "after": lambda m, x: x @ m.w + m.b,
    "before": lambda m, x: m.b + x @ m.w,
    "with-ones": lambda m, x: x @ m.w + m.b[None, None],
    "one-number": lambda m, x: x @ m.w + m.b[:1],
    "scaled": lambda m, x: torch.add(x @ m.w, m.b, alpha=-2),
}


@pytest.mark.parametrize("name", BIASES)
def test_an_untransposed_weight_and_a_bias_added_afterwards(name):
    assert formed(Model(BIASES[name], w=r(5, 6), b=r(6)), r(6, 6, 5)) == ["linear"]


def test_einsum():
    model = Model(lambda m, x: torch.einsum("abk,kn->abn", x, m.w), w=r(5, 6))
    assert formed(model, r(2, 3, 5)) == ["linear"]


def test_a_bias_behind_a_view():
    model = Model(lambda m, x: (x @ m.w).view(2, 3, 6) + m.b, w=r(5, 6), b=r(6))
    assert formed(model, r(6, 5)) == ["linear", "view"]


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0.5), (-1.5, 1), (2, 3), (2, 0), (1, 0)])
def test_alpha_and_beta(alpha, beta):
    model = Model(
        lambda m, x: torch.addmm(m.b, x, m.w, alpha=alpha, beta=beta),
        w=r(4, 9),
        b=r(9) if beta else torch.full((9,), NAN),
    )
    ops = formed(model, r(3, 4))
    assert "linear" in ops and "addmm" not in ops


def test_alpha_that_keeps_a_half_product_in_range():
    model = Model(
        lambda m, x: torch.addmm(m.b, x, m.w, alpha=2**-10),
        w=torch.full((4, 3), 300).half(),
        b=r(3).half(),
    )
    compiled = check(model, torch.full((2, 4), 300).half())
    assert remarks_of(compiled, PASS, False) == ["its parts would each be rounded to float16"]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_other_dtypes(dtype):
    assert formed(nn.Linear(33, 7).to(dtype), r(2, 3, 33).to(dtype)) == ["linear"]


def test_weights_that_are_inputs():
    def products(x, w, b):
        return F.linear(x, w, b), x.transpose(0, 1) @ w.t() + b, F.linear(x, w[2:]), x @ w[:5]

    ops = formed(products, r(2, 3, 5), r(7, 5), r(7))
    assert ops.count("linear") == 4
    assert not {"mm", "bmm", "addmm", "add"} & set(ops)


def test_tied_weights():
    model = Model(
        lambda m, ids: m.head(m.embed(ids) @ m.embed.weight[:5]),
        embed=nn.Embedding(11, 5),
        head=nn.Linear(5, 11),
    )
    model.head.weight = model.embed.weight
    assert formed(model, torch.randint(0, 11, (2, 3))) == ["embedding", "linear", "linear"]


def test_intermediates_with_other_users():
    def body(m, x):
        transposed, rows = m.w.t(), x.view(6, 5)
        product = rows @ transposed
        return product.view(2, 3, 7) + m.b, product + m.b, product, transposed, rows

    compiled = check_on_and_off(PASS, Model(body, w=r(7, 5), b=r(7)), r(2, 3, 5))
    assert ops_in(compiled, PASS).count("linear") == 1
    declines = remarks_of(compiled, PASS, False)
    assert len(declines) == 2
    assert all(x.startswith("the product is also used by aten.") for x in declines)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: x @ m.w + m.b[:, None], "varies by row"),
        (lambda m, x: torch.addmm(m.b[:, None], x, m.w), "varies by row"),
        (lambda m, x: x @ m.w + m.b.expand(2, 1, 6), "varies by row"),
        (lambda m, x: x @ m.w + m.b[None, None], "changes the rank"),
        (lambda m, x: x @ m.w + m.b.double(), "or the dtype"),
    ],
)
def test_addends_that_are_no_bias(body, reason):
    compiled = check_on_and_off(PASS, Model(body, w=r(5, 6), b=r(6)), r(6, 5))
    assert ops_in(compiled, PASS)[-1] == "add"
    assert reason in "".join(remarks_of(compiled, PASS, False))


def test_a_matrix_for_each_batch_is_no_linear():
    compiled = check(Model(lambda m, x: x @ m.w, w=r(3, 5, 5)), r(3, 5, 5))
    assert remarks_of(compiled, PASS, False) == ["the right factor differs between batches"]


def test_dynamic_shapes():
    model = Model(
        lambda m, x: (m.fc(x), m.fc(x.transpose(0, 1)), m.b + x @ m.w),
        fc=nn.Linear(5, 7),
        w=r(5, 4),
        b=r(4),
    )
    compiled = check(model, r(2, 3, 5), dynamic_shapes=[({0: "batch", 1: "seq"},)])
    assert sorted(ops_in(compiled, PASS)) == ["linear"] * 3 + ["permute"]
    for batch, seq in ((1, 1), (5, 5), (1, 7), (4, 1)):
        assert_matches(compiled, model, r(batch, seq, 5))
