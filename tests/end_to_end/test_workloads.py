import pytest
import torch
import workloads
from live_set import arena_and_live_bytes
from support import (
    assert_close_overall,
    assert_every_op_has_a_source,
    assert_stages_parse_back,
    count_kernels,
    in_sweep,
    randomised,
)
from transformers import BertConfig, BertModel

import stepwell

# These take long, and are made of the same layers as others.
LARGER = "minilm-s16", "bert-base-s128", "distilgpt2-s64", "vit-base", "resnet50", "mobilenet-v2"
ENCODER_LAYERS = {"minilm-s128": 6, "bert-base-s128": 12}


@pytest.mark.parametrize("name", [in_sweep(x) if x in LARGER else x for x in workloads.BUILDERS])
def test_a_workload_matches_eager(name, tmp_path):
    model, inputs = workloads.build(name)
    if not name.startswith(("mlp", "mobilenet", "resnet")):
        randomised(model)  # a fresh BERT's biases are all zero
    compiled = stepwell.compile(model, inputs)
    assert_close_overall(compiled(*inputs), model(*inputs))

    assert_every_op_has_a_source(compiled)
    rewritten = compiled.stages["decompose-softmax"]
    assert "aten.linear" in rewritten
    assert not any(op in rewritten for op in ("aten.addmm", "batch_norm", "softmax %"))
    stored = sum(parameter.nbytes for parameter in model.parameters())
    growth = 1.4 if name.startswith("resnet") else 1.1  # Winograd's filters are larger
    assert compiled._program.weights.nbytes <= growth * stored
    if name.startswith(("mobilenet", "resnet")):
        arena, alive = arena_and_live_bytes(compiled.stages["plan-memory"])
        assert alive <= arena <= 1.25 * alive
    if layers := ENCODER_LAYERS.get(name):
        assert max(len(text.encode()) for text in compiled.stages.values()) < 1_000_000
        assert_stages_parse_back(compiled, ["import", "plan-memory", "expand-math"])
        # Four products, attention and two norms in each layer, and all layers share their code.
        assert count_kernels(compiled) <= layers * 7 + 4
        assert compiled.stages["lower-to-loops"].count("func.func private @matmul") == 4
        compiled.report(page := tmp_path / "report.html")
        assert page.stat().st_size < 10_000_000


@pytest.mark.parametrize(
    ("attention", "layers"), [("sdpa", 1), in_sweep("sdpa", 2), in_sweep("eager", 2)]
)
def test_a_hugging_face_model_as_it_comes(attention, layers):
    config = BertConfig(
        vocab_size=99,
        hidden_size=60,
        num_hidden_layers=layers,
        num_attention_heads=3,
        intermediate_size=70,
        initializer_range=0.2,
        attn_implementation=attention,
    )
    model = randomised(BertModel(config))

    def batch(count, length):
        lengths = torch.randint(1, length + 1, (count, 1))
        return {
            "input_ids": torch.randint(0, 99, (count, length)),
            "token_type_ids": torch.randint(0, 2, (count, length)),
            "attention_mask": (torch.arange(length) < lengths).long(),
        }

    example = batch(2, 9)
    shapes = {name: {0: "batch", 1: "seq"} for name in example}
    compiled = stepwell.compile(model, kwargs=example, dynamic_shapes=shapes)
    assert_stages_parse_back(compiled)
    assert "seq * seq" not in compiled.stages["plan-memory"]
    for inputs in (batch(1, 1), batch(1, 17), batch(5, 1), batch(3, 150), batch(2, 512)):
        assert_close_overall(compiled(**inputs), model(**inputs))
    with pytest.raises(stepwell.InputError, match=r'has 600 at axis 1 \("seq"\), .* 1 to 512'):
        compiled(**batch(1, 600))
