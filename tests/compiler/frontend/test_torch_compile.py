import copy
from unittest.mock import patch

import pytest
import torch
from small_models import net
from support import (
    Model,
    assert_close_overall,
    assert_equal_to_rounding,
    assert_matches,
    randomised,
)
from torch import nn

import stepwell
from stepwell.compiler.frontend.dynamo import variant

graph_break = torch._dynamo.graph_break


@pytest.fixture(autouse=True)
def compilations():
    torch.compiler.reset()
    with torch.no_grad(), patch.object(variant, "compile", wraps=variant.compile) as spy:
        yield spy


def compiled(model, **options):
    return torch.compile(model, backend="stepwell", **options)


def test_shapes_change_and_two_compilations_serve_them_all(compilations):
    model, _ = net()
    function = compiled(model)
    for batch in (7, 9, 2, 100):
        assert_matches(function, model, torch.randn(batch, 24))
    assert compilations.call_count == 2


def test_python_runs_between_the_graphs(compilations):
    def body(m, x):
        y = m.fc(x)
        return y.sin() if y.sum() > 0 else y[:, :2].cos()

    model, x = Model(body, fc=nn.Linear(4, 4, bias=False)), torch.randn(3, 4)
    function = compiled(model)
    for sign in (1, -1, 1):
        assert_matches(function, model, x * sign)
    assert compilations.call_count == 3


@pytest.mark.parametrize("freezing", [False, True])
def test_updated_weights_are_used(compilations, freezing):
    model, x = nn.Sequential(nn.Linear(24, 9), nn.BatchNorm1d(9)).eval(), torch.randn(3, 24)
    function, layer = compiled(model, options={"freezing": freezing, "threads": 1}), model[0]
    updates = [
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: model[1].running_mean.normal_(),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(9))),
        lambda: layer.weight.data.normal_(),
    ]
    for update in updates:
        update()
        assert_matches(function, model, x)
    assert compilations.call_count == (5 if freezing else 1)


def test_freezing_sees_writes_that_pytorch_does_not_count(compilations):
    def fused_step():
        with torch.enable_grad():
            model(x).square().sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()

    model, x = nn.Sequential(nn.Linear(300, 200), nn.BatchNorm1d(200)).eval(), torch.randn(9, 300)
    function, array = compiled(model, options={"freezing": True}), model[0].weight.detach().numpy()
    updates = [
        lambda: None,
        lambda: torch.optim.swa_utils.update_bn([x * 3 + 5], model),
        fused_step,
        lambda: array[100, 150:151].fill(7),
        lambda: model[0].weight.data.mul_(1),
    ]
    for update in updates:
        update()
        assert_matches(function, model, x)
    assert compilations.call_count == 4


@pytest.mark.parametrize("freezing", [False, True])
def test_writes_reach_the_model_and_the_inputs(freezing):
    model = Model(lambda m, x: m.total.add_(x.mul_(2).sum(0)) * 2, total=torch.randn(3))
    reference, function = copy.deepcopy(model), compiled(model, options={"freezing": freezing})
    ours, theirs = (x := torch.randn(3, 4)).clone().T, x.clone().T
    for _ in range(2):
        actual, expected = function(ours), reference(theirs)
        assert_equal_to_rounding((actual, ours, model.total), (expected, theirs, reference.total))


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_strides_are_eagers_across_a_break(dynamic):
    def model(x):
        y = x.T * 2
        row, column, bits = x[1], y[:, 1:], y.T.view(torch.int32)
        flat = (x.T + 1).T.view(-1)
        graph_break()
        row.add_(1)
        graph_break()
        column.mul_(3)
        graph_break()
        return y, flat, bits + 0

    function = compiled(model, dynamic=dynamic)
    for rows in (4, 6) if dynamic else (4,):
        ours, theirs = (x := torch.randn(rows + 1, 5)).clone()[1:], x.clone()[1:]
        actual, expected = function(ours), model(theirs)
        assert_equal_to_rounding((actual, ours), (expected, theirs))
        assert actual[0].stride() == expected[0].stride()


def test_a_view_is_of_its_own_input_whatever_that_shared_memory_with():
    def model(a, b):
        return a + 1, b.split(2)[1]

    function, x = compiled(model), torch.randn(8)
    assert_matches(function, model, x[:4], x[4:])
    assert_matches(function, model, torch.randn(4), torch.randn(4))


def test_numbers_may_change(compilations):
    def model(x, count, factor):
        return x[:count] * factor + count, x.shape[0] + 1

    function = compiled(model, dynamic=True)
    for arguments in [(3, 0.5), (4, 0.25), (5, 3.0)]:
        assert_matches(function, model, torch.randn(9), *arguments)
    assert compilations.call_count == 1
    for arguments in [(-2, 0.5), (0, 0.5), (1, 0.5)]:
        assert_matches(function, model, torch.randn(9), *arguments)


def test_a_transformer_with_dynamic_shapes(compilations):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, intermediate_size=48, **sizes)
    )
    function = compiled(model.eval(), dynamic=True)
    with torch.inference_mode():
        for shape in [(2, 7), (3, 11), (4, 5)]:
            ids = torch.randint(50, shape)
            assert_close_overall(function(ids, ids > 5), model(ids, ids > 5))
    assert compilations.call_count <= 2


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoder_layer_which_takes_a_fused_kernel_outside_export(norm_first):
    options = {"norm_first": norm_first, "activation": "gelu" if norm_first else "relu"}
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)

    def body(m, x, padding, order):
        y = m.layer(x, order if norm_first else None, padding)
        return m.layer.self_attn(y, y, y, need_weights=norm_first, average_attn_weights=False)

    model = randomised(Model(body, layer=layer))
    function = compiled(model, dynamic=True, options={"freezing": norm_first})
    for batch, length in [(3, 5), (4, 7)]:
        padding = torch.arange(length) > torch.randint(length, (batch, 1))
        order = torch.ones(length, length).triu(1).bool()
        assert_matches(function, model, torch.randn(batch, length, 16), padding, order)


def test_gradients_are_refused_and_inference_still_works():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    function = compiled(model)

    def accumulate(total):
        total.add_(model.bias)

    def without(x):
        with torch.no_grad():
            return model(x)

    with torch.enable_grad():
        with pytest.raises(stepwell.CompileError, match=r"need gradients.*\n.*torch.no_grad"):
            function(x)
        with pytest.raises(stepwell.CompileError, match="gradients flow through"):
            compiled(accumulate)(torch.zeros(4))
        assert_matches(compiled(without), without, x)
        assert torch.is_grad_enabled()
    assert_matches(function, model, x)


def test_errors_name_the_users_line_and_nothing_falls_back():
    def unsupported(x):
        return x + torch.special.airy_ai(x)

    def gaps(x):
        return x.contiguous().add_(1)

    with pytest.raises(stepwell.CompileError, match=r"airy_ai, at test_torch_compile.py:\d+"):
        compiled(unsupported)(torch.rand(3))
    with pytest.raises(stepwell.CompileError, match="with gaps in its memory"):
        compiled(gaps)(torch.rand(6)[::2])
    with pytest.raises(stepwell.InputError, match="out of range: 5"):
        compiled(nn.Embedding(3, 2))(torch.tensor([5]))
    for options in ({"mode": "max-autotune"}, {"options": {"freeze": True}}):
        with pytest.raises(stepwell.CompileError, match="its options are freezing"):
            compiled(nn.Tanh(), **options)(torch.rand(3))
