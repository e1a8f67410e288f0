"""Small causal models with random weights, against transformers' own `generate`."""

import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import transformers as hf
from causal_models import CONTEXT, GROUPED, byte_tokenizer, saved, theirs, word_tokenizer, words
from support import in_sweep, run_command
from transformers.integrations import sdpa_attention

import stepwell
from stepwell import CompileError, InputError
from stepwell.bfloat16 import BFLOAT16
from stepwell.compiler.cli.main import main
from stepwell.compiler.driver import Options
from stepwell.compiler.frontend.layers import layers_of
from stepwell.integrations.generation import agreement, decoder
from stepwell.integrations.generation.causal import step_compiler_for
from stepwell.integrations.generation.generation_config import Settings
from stepwell.integrations.generation.sampling import Sampling
from stepwell.integrations.huggingface import buffers
from stepwell.integrations.huggingface.step import within_range
from stepwell.integrations.huggingface.step_compiler import StepCompiler

OTHERS = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},
    "phi": {},
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma2": GROUPED | {"sliding_window": 9},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "mixtral": GROUPED | {"num_local_experts": 4},
}
SWITCH = 32
LONG_ROPE = {
    "num_key_value_heads": 2,
    "original_max_position_embeddings": SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": SWITCH,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
# With these, the logits depend on how transformers divides the tokens among its calls.
UNEVEN = {
    "dropped at the switch": ("phi3", LONG_ROPE),
    "kept at the switch": ("llama", LONG_ROPE),
    "never kept": ("llama", LONG_ROPE | {"use_cache": False}),
    "a window without a mask": ("moshi", GROUPED | {"ffn_dim": 48, "sliding_window": 9}),
    "a window with a mask": ("mistral", OTHERS["mistral"]),
    "positions that generate gives": ("roberta", {"is_decoder": True, "pad_token_id": 1}),
}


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


@pytest.fixture
def uncompiled(monkeypatch):
    """The step runs in PyTorch, for tests of what surrounds it."""
    monkeypatch.setattr(StepCompiler, "compiled", lambda x, _: partial(agreement.in_pytorch, x))


def with_settings(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = hf.GenerationConfig.from_pretrained(folder)
    vars(config).update(settings, _from_model_config=False)
    config.to_json_file(folder / "generation_config.json")
    return folder


@pytest.fixture(scope="module")
def repetitive(tmp_path_factory):
    """A model that says the last word again and again, unless a setting stops it."""
    options = GROUPED | {"initializer_range": 0.02, "tie_word_embeddings": True}
    return saved(tmp_path_factory.mktemp("words"), "llama", word_tokenizer, **options)


def test_no_variant_is_compiled_for_a_full_cache(model):
    assert not model.function.variants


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
    assert "graph.if" not in model.function.stages["import"]  # one graph serves a single token too


@pytest.mark.sweep
@pytest.mark.parametrize("kind", OTHERS)
def test_other_architectures(kind, tmp_path):
    saved(tmp_path, kind, **OTHERS[kind])
    model, prompt = stepwell.LanguageModel(tmp_path), "A longer prompt"
    ours = model.generate(prompt, raw=True, max_new_tokens=40)
    assert "".join(ours) == theirs(tmp_path, prompt, 40)
    assert "graph.if" not in model.function.stages["import"]


def check_uneven(case, layers, folder, monkeypatch):
    """Answers cross the switch and the window, and so do prompts in pieces and later turns."""
    monkeypatch.setattr(decoder, "MOST_TOKENS_AT_ONCE", 7)
    kind, options = UNEVEN[case]
    saved(folder, kind, word_tokenizer, num_hidden_layers=layers, **options)
    model = stepwell.LanguageModel(folder, cache=False)
    for turns in ([3, 2, 20, 2], [26, 2], [SWITCH], [SWITCH + 1], [50]):
        conversation, text = model.conversation(), ""
        for length in turns:
            text += (prompt := " " + words(length))
            answer = "".join(conversation.generate(prompt, max_new_tokens=12))
            assert answer == theirs(folder, text, 12), turns
            text += answer


@pytest.mark.parametrize("case", UNEVEN)
def test_the_cache_is_kept_as_transformers_keeps_it(case, tmp_path, monkeypatch, uncompiled):
    check_uneven(case, 2, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "case", ["dropped at the switch", "a window without a mask", in_sweep("kept at the switch")]
)
def test_the_compiled_step_follows_switches_and_windows(case, tmp_path, monkeypatch):
    check_uneven(case, 1, tmp_path, monkeypatch)


@pytest.mark.parametrize("case", ["dropped at the switch", "a window with a mask"])
def test_a_turn_computes_only_its_new_tokens(case, tmp_path, uncompiled):
    kind, options = UNEVEN[case]
    with patch.object(agreement, "in_pytorch", side_effect=agreement.in_pytorch) as step:
        chat = stepwell.LanguageModel(saved(tmp_path, kind, word_tokenizer, **options))
        chat = chat.conversation()
        list(chat.generate(words(40), max_new_tokens=5))
        step.reset_mock()
        list(chat.generate(" w1 w2", max_new_tokens=1))
    assert [call.args[1]["input_ids"].shape for call in step.call_args_list] == [(1, 3)]


def decoder_for(folder, kind, precision="f32", **options):
    """A decoder, and a function that gives the logits of transformers after some tokens."""
    saved(folder, kind, word_tokenizer, **OTHERS[kind] | options)
    model = hf.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    ours = stepwell.LanguageModel(folder, precision=precision, cache=False)
    return ours, lambda tokens: model(torch.tensor([tokens])).logits[0, -1].numpy()


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_window_keeps_little_and_can_go_back(kind, tmp_path, monkeypatch, uncompiled):
    for module, name in [(decoder, "REWIND"), (buffers, "LEAST_ROOM_AHEAD")]:
        monkeypatch.setattr(module, name, 3)
    monkeypatch.setattr(decoder, "MOST_TOKENS_AT_ONCE", 7)
    model, logits_after = decoder_for(tmp_path, kind)
    ours, tokens = model._loaded.decoder(), torch.randint(256, (CONTEXT,)).tolist()
    steps = Mock(side_effect=ours._step)
    ours._step = steps

    def computed_for(prompt, answer=()):
        steps.reset_mock()
        np.testing.assert_allclose(ours.go_to(prompt), logits_after(prompt), atol=1e-4)
        count = sum(len(call.args[0]) for call in steps.call_args_list)
        for token in answer:
            logits = ours.append(token)
            assert ours._buffers.spans[9].room < 30
        if answer:
            np.testing.assert_allclose(logits, logits_after([*prompt, *answer]), atol=1e-4)
        return count

    assert computed_for(tokens[:100], tokens[100:140]) == 100
    assert computed_for([*tokens[:138], 1], tokens[:20]) == 1  # it lies just before the window
    assert computed_for([*tokens[:137], 2, 3]) == 2  # and this one before the last prompt's end
    assert computed_for(tokens[:60], tokens[60:100]) == 60
    assert computed_for([*tokens[:70], 4]) == 11  # from the end of the last prompt
    assert computed_for(tokens[:3], tokens[3:30]) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_cache_follows_the_precision(precision, tmp_path):
    model, logits_after = decoder_for(tmp_path, "gemma2", precision, initializer_range=0.1)
    ours, tokens = model._loaded.decoder(), torch.randint(256, (CONTEXT,)).tolist()
    found = {30: ours.go_to(tokens[:30])} | {n + 1: ours.append(tokens[n]) for n in range(30, 150)}
    for count in (30, 31, 150):
        right = logits_after(tokens[:count])
        assert np.linalg.norm(found[count] - right) < 0.03 * np.linalg.norm(right)
    assert {x.dtype for x in ours._buffers.arrays} == {BFLOAT16}
    plan = model.function.stages["plan-memory"]
    assert plan.count("kernel.scatter") == plan.count(" in input[") == 4
    assert plan.count(" cached ") == 2
    assert not model.function.variants


def test_keys_whose_rounding_shows_stay_in_float32(tmp_path):
    saved(tmp_path, "gpt2", initializer_range=0.1)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    model.transformer.h[0].attn.c_attn.bias.data[32:64] += 3000  # softmax cancels it
    (compiler := step_compiler_for(model)).follow(Options("int8"))
    assert [x.dtype for x in compiler.layouts] == [np.float32, *[BFLOAT16] * 3]
    kept = Options("int8", layers=layers_of([model], "*.1.attn"))
    (compiler := step_compiler_for(model)).follow(kept)
    assert [x.dtype for x in compiler.layouts] == [np.float32, BFLOAT16, np.float32, np.float32]


def test_only_infinity_is_stored_as_infinity():
    numbers = torch.tensor([torch.finfo().max, torch.finfo().min, torch.inf, -torch.inf, torch.nan])
    stored = within_range(numbers, torch.bfloat16).bfloat16().float()
    torch.testing.assert_close(stored, numbers, rtol=2**-8, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_neo", {"attention_types": [[["local"], 1]], "window_size": 9}),
        ("mpt", {"max_seq_len": CONTEXT, "tie_word_embeddings": False}),
    ],
)
def test_the_last_position_takes_the_whole_of_a_table(kind, options, tmp_path):
    saved(tmp_path, kind, word_tokenizer, num_hidden_layers=1, **options)
    model = stepwell.LanguageModel(tmp_path)
    for left in (0, 3):
        prompt = words(CONTEXT - left)
        assert "".join(model.generate(prompt)) == theirs(tmp_path, prompt, left + 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [[17, 17]]},
        {"sequence_bias": [[[9], 5.0]]},
        {"suppress_tokens": [17]},
        {"begin_suppress_tokens": [17]},
        {"forced_eos_token_id": 5},
        {"eos_token_id": [256, 17]},
        {"eos_token_id": 17, "min_new_tokens": 3},
        {"exponential_decay_length_penalty": [2, 50.0], "eos_token_id": 9},
        {"guidance_scale": 30.0},
        {"do_sample": True, "temperature": 9.0, "num_beams": 3, "repetition_penalty": 3.0},
    ],
    ids=" ".join,
)
def test_the_model_s_settings_are_followed(settings, repetitive, tmp_path, uncompiled):
    prompt, folder = words(3), with_settings(repetitive, tmp_path, **settings)
    expected = theirs(folder, prompt, 8)
    assert expected != theirs(repetitive, prompt, 8)
    model = stepwell.LanguageModel(folder, cache=False)
    for _ in range(2):
        assert "".join(model.generate(prompt, max_new_tokens=8)) == expected


def test_a_stop_string_ends_the_answer(folder, tmp_path, uncompiled):
    whole = theirs(folder, "Hi", 60)
    stop = next(letter for letter in whole if letter.isascii() and letter.isalnum())
    with_settings(folder, tmp_path, stop_strings=[stop])
    text = "".join(stepwell.generate(tmp_path, "Hi", raw=True, max_new_tokens=60))
    assert text == theirs(tmp_path, "Hi", 60) == whole[: whole.index(stop) + 1] != whole


def test_settings_apply_to_the_compiled_step_without_a_word(model, folder, tmp_path, capfd):
    settings = {"repetition_penalty": 3.0, "do_sample": True, "top_k": 1, "max_length": 5}
    with patch("torch.export.export", side_effect=AssertionError):  # it is the same step
        penalised = stepwell.LanguageModel(with_settings(folder, tmp_path, **settings))
    greedy = "".join(penalised.generate("Hi", raw=True))
    assert "".join(penalised.generate("Hi", raw=True, temperature=5)) == greedy
    assert capfd.readouterr().err == ""
    assert greedy == theirs(tmp_path, "Hi", 128) != theirs(folder, "Hi", 128)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token_healing": True}, "token_healing is not supported"),
        ({"repetition_penalty": -1.0}, "strictly positive"),
        ({"bad_words_ids": [[999]]}, "vocabulary size is 257"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(settings, message, folder, tmp_path):
    with pytest.raises(CompileError, match=f"{message}.*\\n.*generation_config.json"):
        stepwell.generate(with_settings(folder, tmp_path, **settings), "Hi")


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


def test_tokens_are_drawn_as_transformers_would_draw_them(folder):
    logits, random = torch.randn(1, 257) * 2, np.random.default_rng(0)
    warped = hf.TopPLogitsWarper(0.8)(None, hf.TemperatureLogitsWarper(1.7)(None, logits))
    expected, sampling = warped[0].softmax(0).numpy(), Sampling(1, 1.7, 0.8, None)
    settings = Settings(hf.AutoModelForCausalLM.from_pretrained(folder), byte_tokenizer())
    scores = settings.begin([0], 1, sampling, None).scores(logits[0].numpy())
    drawn = [sampling.choose(scores, random) for _ in range(4000)]
    assert set(drawn) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(np.bincount(drawn, minlength=257) / 4000, expected, atol=0.025)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("others", [{}, {"top_k": 20, "min_p": 0.05, "repetition_penalty": 2.0}])
def test_the_scores_for_sampling_are_those_of_transformers(others, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    vars(model.generation_config).update(others)
    settings = Settings(model, byte_tokenizer())
    for spread, temperature, top_p in product([0.1, 8], [0.3, 1, 4], [1e-6, 0.5, 0.99, 1]):
        logits = torch.randn(1, 257) * spread
        logits[0, :2] = torch.tensor([-torch.inf, torch.finfo().min])
        answer = settings.begin([3, 4, 5], 1, Sampling(1, temperature, top_p), None)
        expected = answer.processors(answer.tokens, logits.clone())[0]
        np.testing.assert_allclose(answer.scores(logits[0].numpy()), expected, rtol=1e-6)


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


def test_the_cache_knows_a_model_by_all_that_it_holds(folder):
    """No change here shows in the logits of a short prompt."""

    def identity(**attributes):
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        vars(model.model.norm).update(attributes)
        return step_compiler_for(model).identity

    values = [
        *(torch.zeros(2), torch.ones(2), np.zeros(2), np.ones(2), {1}, {2}, torch.sin, torch.cos),
        *(SimpleNamespace(limit=1), SimpleNamespace(limit=2), [0] * 99, [0] * 98 + [1]),
    ]
    assert len({identity(extra=value) for value in values}) == len(values)


def test_the_cache_knows_a_model_by_all_its_source(folder, tmp_path, monkeypatch):
    """No change here shows in the logits of a short prompt."""
    sources = {
        "attention_of_mine": "import helper_of_mine\n"
        "LONG = 100\n"
        "def hook(module, args, result):\n"
        "    if result.shape[1] > LONG:\n"
        "        return result * helper_of_mine.scale() + helper_of_mine.OFFSET\n",
        "helper_of_mine": "from table_of_mine import scale\nOFFSET = 0\n",
        "table_of_mine": "def scale():\n    return 2\n",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("attention_of_mine")

    def identity():
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        model.model.norm.register_forward_hook(mine.hook)
        return step_compiler_for(model).identity

    def patched(x, n_rep, repeat=sdpa_attention.repeat_kv):
        return repeat(x, n_rep)

    identities = [identity()]
    assert identity() == identities[0]
    for name in sources:
        (tmp_path / f"{name}.py").write_text(sources[name] + "EDITED = True\n")
        identities.append(identity())
    monkeypatch.setattr(mine, "LONG", 50)
    identities.append(identity())
    monkeypatch.setattr(mine.helper_of_mine, "OFFSET", 1)
    identities.append(identity())
    monkeypatch.setattr(sdpa_attention, "repeat_kv", patched)
    identities.append(identity())
    assert len(set(identities)) == len(identities)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["y" * 200], "context holds 160"),
        (["Hi", "-n", -1], "max_new_tokens must be"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--top-p", 0], "top_p must be"),
        (["Hi", "--top-k", 0], "top_k must be"),
        (["Hi", "--repetition-penalty", 0], "repetition_penalty must be"),
        (["Hi", "--stop", ""], "stop must be"),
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


@pytest.mark.parametrize("kind", ["whisper", "bart", "t5"])
def test_an_encoder_decoder_is_refused(kind, tmp_path):
    hf.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(CompileError, match=rf"encoder-decoder model \({kind}\)"):
        stepwell.generate(tmp_path, "Hi")


def test_a_model_with_another_purpose_is_refused(folder, tmp_path):
    hf.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(tmp_path)
    with pytest.raises(CompileError, match=r"lacks weights that a Llama.* \(lm_head.weight\)"):
        stepwell.generate(tmp_path, "Hi")
    with pytest.raises(CompileError, match="Cannot generate with a BertLMHeadModel"):
        stepwell.generate(saved(tmp_path, "bert"), "Hi")


def test_top_k_and_a_repetition_penalty(model, folder, tmp_path):
    def text(**options):
        return "".join(model.generate("Hi", raw=True, max_new_tokens=30, **options))

    assert text(top_k=1, temperature=9) == text() != text(top_k=50, seed=1)
    penalised = theirs(with_settings(folder, tmp_path, repetition_penalty=3.0), "Hi", 30)
    assert text(repetition_penalty=3) == penalised != text()


def test_an_answer_ends_before_a_stop_string(repetitive, uncompiled):
    model = stepwell.LanguageModel(repetitive)
    assert "".join(model.generate("w17", max_new_tokens=3)) == " w17 w17 w17"
    assert "".join(model.generate("w17", stop=["w99", "7 w1"])) == " w1"
    assert "".join(model.generate("w17", max_new_tokens=2, stop="17 x")) == " w17 w17"


def test_the_chat_command_remembers_its_turns(model, folder):
    conversation = model.conversation()
    answers = ["".join(conversation.generate(x, max_new_tokens=9)) for x in ("One", "Two")]
    lines = ["One", "", "y" * 200, "Two", "/reset", "One", "/exit", "Three"]
    run = run_command(main, "chat", folder, "-n", 9, stdin="\n".join(lines))
    assert (run.status, run.output) == (0, "\n".join([*answers, answers[0], ""]))
    assert "context holds 160" in run.errors
