"""Small models of published architectures, with random weights and dynamic sizes."""

import pytest
import torch
import transformers as hf
from support import assert_close_overall, in_sweep, randomised

import stepwell

ENCODER = {
    "vocab_size": 99,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 40,
    "initializer_range": 0.2,
}
VISION = {key: value for key, value in ENCODER.items() if key != "vocab_size"}
SEQ2SEQ = {"vocab_size": 99, "d_model": 24, "use_cache": False}
AXES = {
    **dict.fromkeys(["input_ids", "attention_mask"], {0: "batch", 1: "seq"}),  # noqa: RUF024
    "decoder_input_ids": {0: "batch", 1: "target"},
    "input_values": {0: "batch", 1: "samples"},
    "input_features": {0: "batch"},
}


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def target(batch, length):
    return {"decoder_input_ids": torch.randint(3, 99, (batch, length // 2 + 1))}


def picture(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def any_picture(batch, length):
    return {"pixel_values": torch.randn(batch, 3, length * 3, 70 - length)}


FAMILIES = {
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**ENCODER)), text),
    "mpnet": (lambda: hf.MPNetModel(hf.MPNetConfig(**ENCODER)), text),
    "distilbert": (
        lambda: hf.DistilBertForSequenceClassification(
            hf.DistilBertConfig(
                vocab_size=99, dim=24, n_layers=2, n_heads=3, hidden_dim=40, initializer_range=0.2
            )
        ),
        text,
    ),
    "roberta": (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**ENCODER)), text),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(
                vocab_size=99,
                n_embd=24,
                n_layer=2,
                n_head=3,
                initializer_range=0.2,
                use_cache=False,
            )
        ),
        text,
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(**ENCODER, num_key_value_heads=1, use_cache=False)
        ),
        text,
    ),
    "mixtral": (
        lambda: hf.MixtralModel(
            hf.MixtralConfig(**ENCODER, num_key_value_heads=1, num_local_experts=4, use_cache=False)
        ),
        text,
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(**SEQ2SEQ, d_kv=8, d_ff=40, num_layers=1, num_heads=3)
        ),
        lambda *sizes: text(*sizes) | target(*sizes),
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24], depths=[1, 1, 1])
        ),
        any_picture,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION, image_size=32, patch_size=8)),
        picture,
    ),
    "dinov2": (
        lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION, image_size=56, patch_size=8)),
        picture,
    ),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                **SEQ2SEQ,
                num_mel_bins=10,
                max_source_positions=15,
                encoder_layers=1,
                decoder_layers=1,
                encoder_attention_heads=3,
                decoder_attention_heads=3,
                encoder_ffn_dim=40,
                decoder_ffn_dim=40,
                pad_token_id=0,
                init_std=0.2,
            )
        ),
        lambda batch, length: (
            {"input_features": torch.randn(batch, 10, 30)} | target(batch, length)
        ),
    ),
    "wav2vec2": (
        lambda: hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(
                **ENCODER,
                conv_dim=(8, 8, 8),
                conv_stride=(5, 2, 2),
                conv_kernel=(10, 3, 2),
                num_conv_pos_embeddings=16,
                num_conv_pos_embedding_groups=2,
            )
        ),
        lambda batch, length: {"input_values": torch.randn(batch, length * 31)},
    ),
}


# The others are compiled by the tests of the integrations, or are made of layers that those have.
QUICK = "gpt2", "mixtral"


@pytest.mark.parametrize("name", [x if x in QUICK else in_sweep(x) for x in FAMILIES])
def test_one_compilation_matches_eager_at_every_size(name):
    build, inputs = FAMILIES[name]
    model, example = randomised(build()), inputs(1, 9)
    image = {0: "batch", 2: "height", 3: "width"} if inputs is any_picture else {0: "batch"}
    shapes = {key: AXES.get(key, image) for key in example}
    compiled = stepwell.compile(model, kwargs=example, dynamic_shapes=shapes)
    for call in (example, inputs(1, 1), inputs(3, 2), inputs(2, 37)):
        with torch.no_grad():
            assert_close_overall(compiled(**call), model(**call))
