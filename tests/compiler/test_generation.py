"""Small causal models with random weights, against transformers' own `generate`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from support import randomised, run_command
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import stepwell
from stepwell import CompileError, InputError
from stepwell.compiler.commands.main import main
from stepwell.compiler.generation import decoder
from stepwell.compiler.generation.sampling import Sampling
from stepwell.compiler.generation.text import pieces_of

CONTEXT = 160
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SMALL = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
OTHERS = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},
    "phi": {},
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma2": GROUPED | {"sliding_window": 9},
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<end>", eos_token="<end>", chat_template=TEMPLATE
    )


def saved(folder, kind, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SMALL | options)
    randomised(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def theirs(folder, text, count):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text)["input_ids"] or [256]])
    mask = torch.ones_like(ids)
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def with_cache(tmp_path_factory):
    variables = {"STEPWELL_CACHE_SIZE": "1G", "STEPWELL_CACHE_DIR": tmp_path_factory.mktemp("c")}
    with patch.dict("os.environ", {name: str(value) for name, value in variables.items()}):
        yield


@pytest.fixture(scope="module")
def model(folder, with_cache):
    return stepwell.LanguageModel(folder)


def test_greedy_text_is_that_of_transformers(model, folder, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_TOKENS_AT_ONCE", 7)
    for prompt in ("", "a", "Fifteen letters", "x" * 100):
        assert "".join(model.generate(prompt, raw=True, max_new_tokens=40)) == theirs(
            folder, prompt, 40
        )
    assert "".join(model.generate("Hi")) == theirs(folder, "<user>Hi<assistant>", 128)
    assert list(model.generate("Hi", max_new_tokens=0)) == []
    plan = model.function.stages["plan-memory"]
    assert plan.count("kernel.scatter") == plan.count(" in input[") == 4
    assert "< room" not in plan


@pytest.mark.sweep
@pytest.mark.parametrize("kind", OTHERS)
def test_other_architectures(kind, tmp_path):
    saved(tmp_path, kind, **OTHERS[kind])
    ours = stepwell.generate(tmp_path, prompt := "A longer prompt", raw=True, max_new_tokens=40)
    assert "".join(ours) == theirs(tmp_path, prompt, 40)


def test_each_conversation_has_its_own_state(model, folder):
    def talk(conversation, *prompts):
        text = ""
        for prompt in prompts:
            text += f"<user>{prompt}<assistant>"
            yield text, (answer := "".join(conversation.generate(prompt, max_new_tokens=9)))
            text += answer

    first, second = model.conversation(), model.conversation()
    turns = [*zip(talk(first, "One", "Two"), talk(second, "Three", "Four"), strict=True)]
    first.reset()
    with ThreadPoolExecutor(2) as threads:
        turns += threads.map(list, [talk(first, "Five", "Six"), talk(model.conversation(), "7")])
    for text, answer in (turn for some in turns for turn in some):
        assert answer == theirs(folder, text, 9)


def test_the_context_ends_an_answer_and_refuses_a_prompt(model, folder):
    almost = "y" * (CONTEXT - 2)
    assert "".join(model.generate(almost, raw=True)) == theirs(folder, almost, 3)
    with pytest.raises(
        InputError, match="prompt has 161 tokens, but the model's context holds 160"
    ):
        model.generate("y" * (CONTEXT + 1), raw=True)
    conversation = model.conversation()
    conversation.generate("y" * 100)
    with pytest.raises(InputError, match="or reset the conversation"):
        conversation.generate("y" * 100)


def test_a_seed_repeats_a_sample(model):
    def sample(**options):
        return "".join(model.generate("Hi", max_new_tokens=20, **options))

    assert sample(temperature=2, seed=1) == sample(temperature=2, seed=1)
    assert sample(temperature=2, seed=1) != sample(temperature=2, seed=2)
    assert sample(top_p=1e-6) == sample(temperature=1e-30) == sample(temperature=0) == sample()


def test_tokens_are_drawn_as_transformers_would_draw_them():
    logits, random = torch.randn(1, 12) * 2, np.random.default_rng(0)
    warped = hf.TopPLogitsWarper(0.8)(None, hf.TemperatureLogitsWarper(1.7)(None, logits))
    expected, sampling = warped[0].softmax(0).numpy(), Sampling(1, 1.7, 0.8, None)
    drawn = [sampling.choose(logits[0].numpy(), random) for _ in range(4000)]
    assert set(drawn) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(np.bincount(drawn, minlength=12) / 4000, expected, atol=0.025)


def test_a_character_is_streamed_when_it_is_whole():
    tokenizer = byte_tokenizer()
    assert list(pieces_of(tokenizer, [], tokenizer("aé 水")["input_ids"])) == ["a", "é", " ", "水"]


def test_the_command_streams_and_does_not_export_again(model, folder):
    options = "--temperature", 1.5, "--top-p", 0.9, "--seed", 3, "-n", 12
    with patch("torch.export.export", side_effect=AssertionError):
        run = run_command(main, "generate", folder, "Hi", *options)
    expected = model.generate("Hi", temperature=1.5, top_p=0.9, seed=3, max_new_tokens=12)
    assert run == (0, "".join(expected) + "\n", "")


@pytest.mark.parametrize("change", ["weight", "config", "precision"])
def test_another_model_is_not_taken_from_the_cache(change, model, folder, tmp_path):
    other = hf.AutoModelForCausalLM.from_pretrained(folder)
    other.model.embed_tokens.weight.data[200, 0] += change == "weight"
    other.config.max_position_embeddings += change == "config"
    other.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with (
        patch("torch.export.export", side_effect=RuntimeError("exported")),
        pytest.raises(CompileError, match="exported"),
    ):
        stepwell.LanguageModel(tmp_path, precision="int8" if change == "precision" else "f32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["y" * 200], "context holds 160"),
        (["Hi", "-n", -1], "max_new_tokens must be"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--top-p", 0], "top_p must be"),
        (["Hi", "--seed", -1], "seed must be"),
        (["Hi", "--threads", 0], "threads"),
        (["\udc80"], "no valid text"),
    ],
)
def test_a_mistake_shows_before_the_compilation(arguments, message, folder):
    with patch("torch.export.export", side_effect=AssertionError):
        run = run_command(main, "generate", folder, *arguments)
    assert run.status != 0
    assert message in run.errors


def test_what_cannot_generate_is_refused(model, folder, tmp_path):
    for prompt in (None, [], [{"role": "user"}], b"Hi"):
        with pytest.raises(InputError, match="A prompt is a string"):
            model.generate(prompt)
    with pytest.raises(CompileError, match="cannot be loaded as a Hugging Face causal"):
        stepwell.generate(tmp_path, "Hi")
    with pytest.raises(CompileError, match="Cannot generate with a MambaForCausalLM"):
        stepwell.generate(saved(tmp_path, "mamba"), "Hi")
    with (
        patch.dict(sys.modules, transformers=None),
        pytest.raises(CompileError, match="pip install transformers"),
    ):
        stepwell.generate(folder, "Hi")
