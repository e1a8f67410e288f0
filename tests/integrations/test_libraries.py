"""Accelerated models and pipelines of other libraries, small and with random weights."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from causal_models import GROUPED, saved, word_tokenizer, words
from PIL import Image
from published_models import TEXTS, saved_bert, saved_embedder, timm_importable
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import assert_close_overall, randomised, rows_in_last_call
from torch.nn.modules.module import register_module_forward_hook

import stepwell


def assert_alike(ours, theirs):
    """The same labels and texts, and numbers within 1e-4."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_alike(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(ours, str):
        assert ours == theirs
    else:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def check_pipeline(pipeline, *calls, **options):
    fast = stepwell.accelerate(pipeline)
    assert type(fast) is type(pipeline)
    for given in calls:
        assert_alike(fast(given, **options), pipeline(given, **options))
    assert len(fast.model.forward.functions) == 1


def test_sentence_transformer(tmp_path):
    fast = stepwell.accelerate(model := SentenceTransformer(str(saved_embedder(tmp_path))))
    assert_alike(fast.encode(TEXTS[0]), model.encode(TEXTS[0]))
    (function,) = fast.forward.functions
    for options in ({"batch_size": 2}, {"truncate_dim": 4, "normalize_embeddings": True}):
        assert_alike(fast.encode(TEXTS, **options), model.encode(TEXTS, **options))
    fast.max_seq_length = model.max_seq_length = 4
    assert_alike(fast.encode(TEXTS), model.encode(TEXTS))
    assert fast.forward.functions == [function]
    assert rows_in_last_call(function) == model.preprocess(TEXTS)["attention_mask"].sum()
    profile = fast.profile(fast.encode, TEXTS, batch_size=2)
    assert profile.computed_tokens == model.preprocess(TEXTS)["attention_mask"].sum()
    (attention,) = (kernel for kernel in profile.kernels if kernel.name.startswith("attention"))
    pairs = int(model.preprocess(TEXTS)["attention_mask"].sum(1).square().sum())
    assert 4 * 16 * pairs <= attention.flops < 5 * 16 * pairs  # from the sizes of each iteration
    copy = pickle.loads(pickle.dumps(fast))
    assert copy.forward.module is copy and copy.max_seq_length == 4
    fast.save(str(tmp_path / "saved"))
    assert_alike(SentenceTransformer(str(tmp_path / "saved")).encode(TEXTS), model.encode(TEXTS))


def test_who_reads_the_embeddings_of_tokens_gets_them(tmp_path):
    fast = stepwell.accelerate(model := SentenceTransformer(str(saved_embedder(tmp_path))))
    for ours, theirs in zip(
        *(x.encode(TEXTS, output_value=None) for x in (fast, model)), strict=True
    ):
        assert_alike(ours["token_embeddings"], theirs["token_embeddings"])
    fast.register_forward_hook(lambda _, __, features: seen.update(features))
    seen = {}
    assert_alike(fast.encode(TEXTS), model.encode(TEXTS))
    assert "token_embeddings" in seen and len(fast.forward.functions) == 1


def test_a_global_hook_gets_the_embeddings_of_tokens(tmp_path):
    fast = stepwell.accelerate(model := SentenceTransformer(str(saved_embedder(tmp_path))))
    seen = {}

    def record(module, _, features):
        if module is fast or module is model:
            seen[module is fast] = features.get("token_embeddings")

    with register_module_forward_hook(record):
        assert_alike(fast.encode(TEXTS), model.encode(TEXTS))
    assert_alike(seen[True], seen[False])


def test_cross_encoder(tmp_path):
    model = CrossEncoder(str(saved_bert(tmp_path, hf.BertForSequenceClassification, num_labels=1)))
    fast, pairs = stepwell.accelerate(model), [(TEXTS[1], text) for text in TEXTS]
    assert_alike(fast.predict(pairs), model.predict(pairs))
    mask = model.preprocess(pairs)["attention_mask"]
    assert rows_in_last_call(*fast.forward.functions) == mask.sum() < mask.numel()
    assert_alike(fast.rank(TEXTS[0], TEXTS[1:]), model.rank(TEXTS[0], TEXTS[1:]))
    assert len(fast.forward.functions) == 1


def test_text_classification(tmp_path):
    folder = str(saved_bert(tmp_path, hf.BertForSequenceClassification))
    check_pipeline(hf.pipeline("text-classification", folder), TEXTS[0], TEXTS, batch_size=2)


@pytest.mark.sweep  # it differs from the last only in the library's own Python
def test_token_classification(tmp_path):
    folder = str(saved_bert(tmp_path, hf.BertForTokenClassification))
    check_pipeline(hf.pipeline("token-classification", folder), TEXTS[0], TEXTS)


def test_image_classification():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    model = randomised(hf.ResNetForImageClassification(config))
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    noise = np.random.default_rng(0).integers(0, 256, (3, 40, 50, 3), np.uint8)
    pictures = list(map(Image.fromarray, noise))
    pipeline = hf.pipeline("image-classification", model, image_processor=processor)
    check_pipeline(pipeline, pictures[0], pictures, batch_size=3)


def test_text_generation(tmp_path):
    folder = str(saved(tmp_path, "llama", word_tokenizer, num_hidden_layers=1, **GROUPED))
    pipeline = hf.pipeline("text-generation", folder)
    check_pipeline(pipeline, words(3), [words(9), words(1)], max_new_tokens=9, do_sample=False)


def test_speech_recognition(tmp_path):
    (vocabulary := tmp_path / "vocab.json").write_text('{"<pad>": 0, "|": 1, "a": 2, "b": 3}')
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [40]}
    config = hf.Wav2Vec2Config(
        vocab_size=4, num_hidden_layers=1, num_conv_pos_embeddings=4, **sizes, **convolutions
    )
    pipeline = hf.pipeline(
        "automatic-speech-recognition",
        hf.Wav2Vec2ForCTC(config).eval(),
        tokenizer=hf.Wav2Vec2CTCTokenizer(vocabulary),
        feature_extractor=hf.Wav2Vec2FeatureExtractor(),
    )
    sound = np.random.default_rng(0).standard_normal(3000, np.float32)
    assert len(pipeline(sound)["text"]) > 9
    check_pipeline(pipeline, sound, sound[:700])


@torch.no_grad()
def test_timm():
    with timm_importable():
        from timm.models import ConvMixer

    model = randomised(ConvMixer(8, 1, kernel_size=3, patch_size=4, num_classes=5))
    fast = stepwell.accelerate(model)
    for shape in [(1, 3, 32, 32), (3, 3, 20, 45)]:
        assert_close_overall(fast(pictures := torch.randn(shape)), model(pictures))
    assert len(fast.forward.functions) == 1
    assert_close_overall(fast.forward_features(pictures), model.forward_features(pictures))
    assert fast.blocks.forward.functions
