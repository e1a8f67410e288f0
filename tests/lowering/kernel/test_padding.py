"""skip-padding and hoist-slices: the same results, from fewer rows."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    INF,
    NAN,
    Model,
    assert_close_overall,
    assert_equal_to_rounding,
    assert_every_op_has_a_source,
    assert_matches,
    assert_stages_parse_back,
    check,
    in_sweep,
    randomised,
    remarks_of,
    rows_in_last_call,
    stage_file,
)
from torch import nn

import stepwell

WIDTH, HEADS = 16, 2
LEAST = torch.finfo(torch.float32).min
ANY_SIZES = [({0: "batch", 1: "seq"},) * 2]


def keys(mask):
    return mask[:, None, None].bool()


def causal(mask):
    steps = torch.arange(mask.shape[1])
    return keys(mask) & (steps[:, None] >= steps)


def window(mask):
    steps = torch.arange(mask.shape[1])
    return keys(mask) & ((steps[:, None] - steps).abs() <= 1)


def by_hand(change):
    return lambda q, k, v, mask: change(q @ k.mT / 3, mask).softmax(-1) @ v


ATTENTIONS = {
    "keys": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, keys(mask)),
    "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, causal(mask)),
    "window": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, window(mask)),
    "added": by_hand(lambda scores, mask: scores + (1 - causal(mask).float()) * LEAST),
    "filled": by_hand(lambda x, mask: x.tanh().masked_fill(~(keys(mask) & keys(mask).mT), LEAST)),
    "soft": by_hand(lambda scores, mask: scores - 3 * (1 - keys(mask).float())),
    "inverted": by_hand(lambda scores, mask: scores.masked_fill(keys(mask), LEAST)),
    "negated": by_hand(lambda scores, mask: -2 * scores.masked_fill(~keys(mask), -1e35)),
    "none": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v),
}
READERS = {
    "mean": lambda h, mask: (h * mask[..., None]).sum(1) / mask.sum(1, True).clamp(min=1),
    "max": lambda h, mask: h.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "zeroed": lambda h, mask: h.abs().log() * mask[..., None],
    "first": lambda h, mask: h[:, 0],
    "end": lambda h, mask: h[:, -1],
    "last": lambda h, mask: h[torch.arange(h.shape[0]), mask.cumsum(1).argmax(1)],
    "padding": lambda h, mask: torch.where(mask[..., None].bool(), 0, h),
    "all": lambda h, mask: h,
    "plain mean": lambda h, mask: h.mean(1),
}


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.norm = attention, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attention(q, k, v, mask).transpose(1, 2).flatten(2))


def encoder(attention, reader, layers=2):
    def body(m, x, mask):
        for layer in m.layers:
            x = layer(x, mask)
        return READERS[reader](x, mask)

    stack = nn.ModuleList(Layer(ATTENTIONS[attention]) for _ in range(layers))
    return randomised(Model(body, layers=stack))


def masks(batch, length):
    """Padding on the right and on the left, holes, none, and sequences without a token."""
    right = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    holes = torch.rand(batch, length) < 0.5
    one_empty = holes & (torch.arange(batch)[:, None] != batch // 2)
    return [x.long() for x in (right, right.flip(1), holes, one_empty, holes | True, holes & False)]


def tokens_computed(compiled, *args):
    compiled(*args)
    return rows_in_last_call(compiled)


def is_packed(compiled):
    return "?tokens" in compiled.stages["skip-padding"]


QUICK = {("keys", "mean"), ("added", "last"), ("window", "first"), ("filled", "zeroed")}


@pytest.mark.parametrize(
    ("attention", "reader"),
    [(a, r) if (a, r) in QUICK else in_sweep(a, r) for a in ATTENTIONS for r in READERS],
)
def test_any_mask_gives_the_results_of_eager(attention, reader):
    model = encoder(attention, reader)
    example = torch.randn(3, 7, WIDTH), masks(3, 7)[0]
    compiled = stepwell.compile(model, example, dynamic_shapes=ANY_SIZES)
    for batch, length in (1, 1), (1, 9), (4, 2), (5, 41):
        for mask in masks(batch, length):
            x = torch.randn(batch, length, WIDTH)
            actual, expected = compiled(x, mask), model(x, mask).detach()
            if reader == "zeroed":  # the logarithm magnifies the rounding of small numbers
                actual, expected = actual.exp(), expected.exp()
            assert_equal_to_rounding(actual, expected)
    if reader in ("all", "plain mean"):
        assert not is_packed(compiled)
    elif attention != "none":
        assert is_packed(compiled)


def test_only_the_needed_tokens_are_computed():
    model, x = encoder("keys", "mean"), torch.randn(3, 7, WIDTH)
    compiled = check(model, x, masks(3, 7)[0])
    for mask in masks(3, 7)[:5]:
        assert tokens_computed(compiled, x, mask) == mask.sum()
    assert len(remarks_of(compiled, "skip-padding", applied=True)) == 6
    assert compiled.stages["lower-to-loops"].count("func.func private @attention") == 1
    assert_stages_parse_back(compiled, ["skip-padding", "plan-memory"])
    assert_every_op_has_a_source(compiled)
    assert compiled.verify(x, masks(3, 7)[2]).ok


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_packed_code_is_saved_and_resumed(precision, tmp_path):
    model, x, mask = encoder("window", "mean"), torch.randn(5, 40, WIDTH), masks(5, 40)[2]
    options = {"precision": precision, "target": ["x86-64-v2", None], "dump": tmp_path / "dump"}
    compiled = stepwell.compile(model, (x, mask), dynamic_shapes=ANY_SIZES, threads=1, **options)
    compiled.save(file := tmp_path / "model.stepwell")
    resumed = stepwell.compile(stage_file(tmp_path / "dump", "select-schedules"))
    for other in (stepwell.load(file, threads=3), resumed):
        assert torch.equal(other(x, mask), compiled(x, mask))


@pytest.mark.parametrize("attention", ["soft", in_sweep("inverted"), in_sweep("negated")])
def test_padding_that_a_token_sees_is_computed(attention):
    model, x = encoder(attention, "mean"), torch.randn(2, 6, WIDTH)
    mask = torch.tensor([[1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]])
    assert tokens_computed(check(model, x, mask), x, mask) == 12


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_nan_in_the_padding_is_dropped_and_one_in_a_token_stays_in_its_sequence(bad):
    model, x = encoder("keys", "mean", layers=1), torch.randn(3, 5, WIDTH)
    mask = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0], [0, 0, 1, 0, 1]])
    compiled, expected = check(model, x, mask), model(x, mask).detach()
    x[mask == 0] = bad
    assert_equal_to_rounding(compiled(x, mask), expected)
    x[1, 3], expected[1] = bad, NAN
    assert_equal_to_rounding(compiled(x, mask), expected)


def test_a_product_under_a_mask_is_split_off_and_packed():
    model = Model(lambda m, x, mask: m.fc(x).relu() * mask[..., None], fc=nn.Linear(WIDTH, 40))
    x, mask = torch.randn(1, 9, WIDTH), torch.tensor([[0, 0.5, -2, 0, 0, 1, 0, 0, 0]])
    assert tokens_computed(check(model, x, mask), x, mask) == 3


@pytest.mark.parametrize(
    "mixing",
    [
        lambda h: h.roll(1, 1),
        lambda h: h - h.mean(1, keepdim=True),
        in_sweep(lambda h: h.flip(0)),
        in_sweep(lambda h: h.cumsum(1)),
        in_sweep(lambda h: h.transpose(0, 1)),
        in_sweep(lambda h: F.avg_pool1d(h.mT, 3, 1, 1).mT),
    ],
)
def test_what_mixes_tokens_reads_them_all(mixing):
    def body(m, x, mask):
        return READERS["mean"](m.second(mixing(m.first(x).tanh())), mask)

    model = Model(body, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    compiled = check(model, x := torch.randn(4, 4, 4), masks(4, 4)[0])
    for mask in masks(4, 4):
        assert_matches(compiled, model, x, mask)


@pytest.mark.parametrize("reader", ["first", "last", in_sweep("end")])
def test_a_last_layer_computes_the_position_that_is_read(reader):
    model, x, mask = encoder("none", reader, layers=1), torch.randn(3, 50, WIDTH), masks(3, 50)[0]
    compiled = check(model, x, mask)
    flops = sorted(kernel.flops or 0 for kernel in compiled.profile(x, mask).kernels)
    assert remarks_of(compiled, "hoist-slices", applied=True)
    assert 2 * 3 * WIDTH * WIDTH <= sum(flops[:-2]) < 2 * 3 * 50 * WIDTH * WIDTH


@pytest.mark.parametrize("is_affine", [True, False])
def test_a_product_is_computed_where_a_constant_table_reaches(is_affine):
    table = 34 + torch.arange(6)[:, None] - 5 * torch.arange(6)
    table[2, 3] += not is_affine
    model = Model(lambda m, x: m.fc(x).gather(1, m.table), fc=nn.Linear(8, 40), table=table)
    compiled = check(model, torch.randn(6, 8))
    assert any("31 of 40 positions" in x for x in remarks_of(compiled, "hoist-slices", True))
    assert ("kernel.position" in compiled.stages["hoist-slices"]) != is_affine


def _published(name, **config):
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = getattr(transformers, f"{name}Config")(
        **small, intermediate_size=48, vocab_size=99, pad_token_id=0, **config
    )
    settings.initializer_range, settings.use_cache = 0.2, False
    model = getattr(transformers, f"{name}ForSequenceClassification")(settings)
    return randomised(Model(lambda m, ids, mask: m.net(ids, attention_mask=mask).logits, net=model))


RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DebertaV2", RELATIVE),
        ("Bert", {}),
        ("MPNet", {}),
        ("GPT2", {}),
        ("Llama", {"num_key_value_heads": 1}),
        ("ModernBert", {"local_attention": 4, "classifier_pooling": "mean"}),
    ],
)
def test_published_classifiers_skip_their_padding(name, config):
    model, ids = _published(name, **config), torch.randint(2, 99, (3, 20))
    compiled = stepwell.compile(model, (ids, masks(3, 20)[0]))
    for mask in masks(3, 20):
        ours, theirs = compiled(ids * mask, mask), model(ids * mask, mask)
        assert torch.equal(ours.isnan(), theirs.isnan())  # as the mean of no tokens is
        assert_close_overall(ours.nan_to_num(), theirs.nan_to_num())
    mask = masks(3, 20)[0]
    assert tokens_computed(compiled, ids * mask, mask) == mask.sum()


@pytest.mark.sweep
@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_own_encoder_skips_its_padding(batch_first):
    def body(m, x, mask):
        h = m.net(x if batch_first else x.transpose(0, 1), src_key_padding_mask=mask == 0)
        return READERS["mean"](h if batch_first else h.transpose(0, 1), mask)

    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=batch_first)
    model = randomised(Model(body, net=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)))
    x, mask = torch.randn(3, 7, WIDTH), masks(3, 7)[0]
    assert tokens_computed(check(model, x, mask), x, mask) == mask.sum()
