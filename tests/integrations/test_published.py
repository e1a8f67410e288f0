"""`stepwell compile NAME` on small models that are saved as published ones are."""

import numpy as np
import pytest
import torch
import transformers as hf
from published_models import SMALL_BERT, TEXTS, bert_tokenizer, saved_bert, saved_embedder
from sentence_transformers import SentenceTransformer
from support import assert_close_overall, in_sweep, randomised, run_command
from tokenizers import Tokenizer

import stepwell
from stepwell.compiler.cli.main import main
from stepwell.integrations.shipping.published import from_pretrained
from stepwell.integrations.shipping.sentences import SentenceEmbedder

VISION = {k: v for k, v in SMALL_BERT.items() if k != "vocab_size"} | {"patch_size": 8}


def test_the_file_and_its_tokenizer_give_what_encode_gives(tmp_path):
    folder = saved_embedder(tmp_path)
    assert run_command(main, "compile", folder, "-o", tmp_path / "m.stepwell").status == 0
    rows = Tokenizer.from_file(str(tmp_path / "m.tokenizer.json")).encode_batch(TEXTS)
    ids, mask, types = np.array([(x.ids, x.attention_mask, x.type_ids) for x in rows]).swapaxes(
        0, 1
    )
    output = stepwell.load(tmp_path / "m.stepwell")(ids, mask, types)
    assert list(output) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert output.last_hidden_state.shape == output[0].shape == (4, 20, 16)
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(output.sentence_embedding, expected, atol=1e-5)


def test_nothing_is_written_if_the_library_gives_other_numbers(tmp_path, monkeypatch):
    folder, start = saved_embedder(tmp_path), SentenceEmbedder.__init__
    monkeypatch.setattr(SentenceEmbedder, "__init__", lambda x, y, parts: start(x, y, parts[:-1]))
    run = run_command(main, "compile", folder, "-o", tmp_path / "m.stepwell")
    assert run.status == 1 and "sentence_embedding differs from the library's" in run.errors
    assert not list(tmp_path.glob("m.*"))


def test_no_weight_is_compiled_that_the_checkpoint_lacks(tmp_path, capsys):
    saved_bert(tmp_path, lambda config: hf.BertModel(config, add_pooling_layer=False))
    config = hf.BertConfig(**SMALL_BERT, architectures=["BertForMaskedLM"])
    config.save_pretrained(tmp_path)
    recipe = from_pretrained(str(tmp_path), True).recipe
    assert "lacks weights of a BertForMaskedLM" in capsys.readouterr().err
    assert list(recipe.model(**recipe.kwargs)) == ["last_hidden_state"]
    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    run = run_command(main, "compile", tmp_path, "-o", tmp_path / "m.stepwell")
    assert run.status == 1 and "encoder.layer.1" in run.errors


def with_tokenizer(kind, config, **options):
    return lambda: (kind(config), bert_tokenizer(model_max_length=64, **options))


def processor(size):
    return hf.ViTImageProcessorPil(size={"height": size, "width": size})


def trocr():
    encoder = hf.ViTModel(hf.ViTConfig(image_size=16, **VISION), add_pooling_layer=False)
    sizes = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_attention_heads": 2}
    decoder = hf.TrOCRForCausalLM(hf.TrOCRConfig(vocab_size=30, decoder_layers=1, **sizes))
    return hf.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder), processor(16)


def clip():
    text = SMALL_BERT | {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    config = hf.CLIPConfig(text_config=text, vision_config=VISION | {"image_size": 16})
    return hf.CLIPModel(config), processor(16), bert_tokenizer(model_input_names=WITHOUT_TYPES)


WITHOUT_TYPES, WITH_TYPES = ["input_ids", "attention_mask"], bert_tokenizer().model_input_names
SMALL_BART = {"vocab_size": 30, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
TEXT = {0: "batch", 1: "seq"}
MODELS = {
    "types that the model ignores": (
        with_tokenizer(hf.DistilBertModel, hf.DistilBertConfig(dim=24, n_layers=1, vocab_size=30)),
        dict.fromkeys(WITH_TYPES, TEXT),
    ),
    "types with no table": (
        with_tokenizer(hf.DebertaV2Model, hf.DebertaV2Config(**SMALL_BERT, type_vocab_size=0)),
        dict.fromkeys(WITH_TYPES, TEXT),
    ),
    "a table with no types": (
        with_tokenizer(hf.BertModel, hf.BertConfig(**SMALL_BERT), model_input_names=WITHOUT_TYPES),
        dict.fromkeys(WITHOUT_TYPES, TEXT),
    ),
    "a classifier on an encoder-decoder": (
        with_tokenizer(
            hf.BartForSequenceClassification,
            hf.BartConfig(**SMALL_BART, eos_token_id=3, pad_token_id=0),
            model_input_names=WITHOUT_TYPES,
        ),
        dict.fromkeys(WITHOUT_TYPES, TEXT),
    ),
    "another size than in training": (
        lambda: (hf.Dinov2Model(hf.Dinov2Config(image_size=64, **VISION)), processor(16)),
        {"pixel_values": {0: "batch"}},
    ),
    "pictures to text": (
        trocr,
        {"pixel_values": {0: "batch"}, "decoder_input_ids": {0: "batch", 1: "decoder_seq"}},
    ),
    "texts and pictures": (
        clip,
        dict.fromkeys(WITHOUT_TYPES, TEXT) | {"pixel_values": {0: "pictures"}},
    ),
}


def save(case, folder):
    model, *processors = MODELS[case][0]()
    for part in (randomised(model), *processors):
        part.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", MODELS)
def test_the_inputs_are_those_of_the_tokenizer_and_the_processor(case, tmp_path):
    save(case, tmp_path)
    recipe = from_pretrained(str(tmp_path), True).recipe
    assert recipe.dynamic_shapes == MODELS[case][1]
    assert recipe.kwargs.get("pixel_values", torch.empty(16)).shape[-1] == 16


@pytest.mark.parametrize("case", list(map(in_sweep, MODELS)))
def test_each_compiles(case, tmp_path):
    model = save(case, tmp_path)
    assert run_command(main, "compile", tmp_path, "-o", tmp_path / "m.stepwell").status == 0
    inputs = {x: y[:1] for x, y in from_pretrained(str(tmp_path), True).recipe.kwargs.items()}
    with torch.no_grad():
        assert_close_overall(
            stepwell.load(tmp_path / "m.stepwell")(**inputs)[0], model(**inputs)[0]
        )
