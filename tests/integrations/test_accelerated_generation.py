"""transformers' own `generate` on an accelerated model, against the same on the original."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
import transformers as hf
from causal_models import GROUPED, SMALL, byte_tokenizer
from support import assert_close_overall, in_sweep, randomised, rows_in_last_call

import stepwell
from stepwell import CompileError, InputError
from stepwell.integrations.generation.agreement import in_pytorch
from stepwell.integrations.huggingface import buffers
from stepwell.integrations.huggingface.buffers import Buffers
from stepwell.integrations.huggingface.caches import Storage
from stepwell.integrations.huggingface.step import held_by
from stepwell.integrations.huggingface.step_compiler import StepCompiler

NTK = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
BART = {
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 24),
    **{"d_model": 16, "init_std": 0.5, "vocab_size": 257, "max_position_embeddings": 160},
    **{"pad_token_id": 256, "eos_token_id": 255, "bos_token_id": 254},
    "decoder_start_token_id": 254,
}
CONFIGS = {
    "llama": SMALL | GROUPED,
    "gpt2": SMALL,
    "bloom": SMALL,
    "gemma2": SMALL | GROUPED | {"sliding_window": 9},
    "gemma4_text": SMALL
    | GROUPED
    | {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 9},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16},
        **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 257},
    },
    "t5": {
        **{"vocab_size": 257, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1},
        **{"num_heads": 2, "decoder_start_token_id": 256, "pad_token_id": 256},
        "initializer_factor": 3.0,
    },
    "bart": BART,
    "marian": BART,
    "mamba": SMALL,
}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 1.5, "num_return_sequences": 2},
    "bans": {"min_new_tokens": 6, "suppress_tokens": [3, 999], "eos_token_id": [*range(0, 257, 3)]},
    "processors": {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "forced_eos_token_id": 7},
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def uncompiled(monkeypatch):
    """The step runs in PyTorch, for tests of what surrounds it."""

    def function(compiler, _):
        return Mock(side_effect=partial(in_pytorch, compiler), state_memory=dict)

    monkeypatch.setattr(StepCompiler, "compiled", function)


def built(kind, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **CONFIGS[kind] | options)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    for module in (x for x in model.modules() if not list(x.buffers())):
        randomised(module)
    return model, stepwell.accelerate(model)


def prompts(*lengths):
    """Padded on the left."""
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 250, mask.shape).masked_fill(mask == 0, 256)
    return {"input_ids": ids, "attention_mask": mask}


def check(model, fast, inputs, count=12, **options):
    def generated(each):
        torch.manual_seed(1)
        return each.generate(**inputs, max_new_tokens=count, **options)

    ours = generated(fast).tolist()
    assert ours == generated(model).tolist()
    return ours


@pytest.fixture(scope="module")
def llama():
    return built("llama")


@pytest.fixture(scope="module")
def bart():
    return built("bart")


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("name", "functions"), [("llama", 1), ("bart", 2)])
def test_each_search_runs_the_same_step(name, functions, search, request):
    model, fast = request.getfixturevalue(name)
    for lengths in [(5,), (9, 2, 4), (1,)]:
        check(model, fast, prompts(*lengths), **SEARCHES[search])
    assert len(fast.forward.functions) == functions


def test_the_padding_of_prompts_is_computed_only_if_the_cache_is_handed_out(llama):
    (model, fast), inputs = llama, prompts(9, 2, 4)
    check(model, fast, inputs, count=1)
    assert rows_in_last_call(*fast.forward.functions) == 15
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    ours, theirs = (held_by(x.generate(**inputs, **options).past_key_values) for x in (fast, model))
    assert_close_overall(ours, theirs)
    for _ in range(3):  # holes, padding on the right, and no token at all
        inputs["attention_mask"] = torch.randint(2, (3, 9)) * torch.tensor([[1], [1], [0]])
        check(model, fast, inputs, count=4)


def test_an_encoder_skips_the_padding_of_its_prompts(bart):
    check(*bart, prompts(9, 2, 4))
    assert rows_in_last_call(bart[1].get_encoder().forward.functions[0]) == 15


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_model_that_ignores_its_mask_keeps_its_padding(kind, uncompiled):
    model, _ = built(kind)
    for name, module in model.named_modules():
        if name.endswith("encoder_attn" if kind == "bart" else "self_attn"):
            module.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
            )
    check(model, stepwell.accelerate(model), prompts(9, 2, 4))


DECODERS = ["gemma4_text", "gemma2", "gpt2", "bloom"]


@pytest.mark.parametrize("kind", ["t5", *map(in_sweep, ["marian", *DECODERS])])
def test_other_architectures(kind):
    check_architecture(kind)


@pytest.mark.parametrize("kind", DECODERS)
def test_the_step_of_other_architectures_in_pytorch(kind, uncompiled):
    check_architecture(kind)


def check_architecture(kind):
    model, fast = built(kind)
    for search in ("greedy", "beams"):
        for lengths in [(3,), (14, 2, 6)]:
            check(model, fast, prompts(*lengths), **SEARCHES[search])
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (
        x.generate(**inputs, **options) for inputs in [prompts(8, 3)] for x in (fast, model)
    )
    assert_close_overall(ours.logits, theirs.logits)


def test_dynamic_ntk_remembers_the_longest_sequence_as_transformers_does():
    model, fast = built(
        "llama", num_hidden_layers=1, max_position_embeddings=10, rope_parameters=NTK
    )
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    for length in (6, 30, 12, 3):
        inputs = prompts(length, 2)
        ours, theirs = (x.generate(**inputs, **options) for x in (fast, model))
        assert_close_overall(ours.logits, theirs.logits)
    assert len(fast.forward.functions) == 1


def test_a_long_answer_grows_its_buffers_and_copies_nothing_else(llama):
    with patch.object(Buffers, "__init__", autospec=True, side_effect=Buffers.__init__) as made:
        for search in ("greedy", "beams"):
            check(*llama, prompts(4, 2), count=100, min_new_tokens=100, **SEARCHES[search])
    assert made.call_count == 2


def test_the_encoder_s_keys_are_computed_once(bart):
    check(*bart, inputs := prompts(5, 3))
    step, cross = bart[1].forward.functions
    assert "encoder_attn.k_proj" in cross.stages["plan-memory"]
    assert "encoder_attn.k_proj" not in step.stages["plan-memory"]
    with patch.object(
        type(step), "__call__", autospec=True, side_effect=type(step).__call__
    ) as run:
        bart[1].generate(**inputs, min_new_tokens=9, max_new_tokens=9, num_beams=2)
    called = [call.args[0] for call in run.call_args_list]
    assert (called.count(cross), called.count(step)) == (1, 9)


def test_stop_strings_streamers_and_criteria(llama):
    tokenizer, inputs = byte_tokenizer(), prompts(5)
    whole = check(*llama, inputs, count=30)[0]
    stop = next(x for x in tokenizer.batch_decode([[x] for x in whole[8:]]) if x.isascii())
    assert len(check(*llama, inputs, count=30, stop_strings=stop, tokenizer=tokenizer)[0]) < 35
    own = hf.StoppingCriteriaList([lambda ids, _: ids[:, -1] == whole[9]])
    assert len(check(*llama, inputs, count=30, stopping_criteria=own)[0]) <= 10
    llama[1].generate(**inputs, max_new_tokens=30, streamer=(streamer := Mock()))
    assert torch.cat([x.args[0].flatten() for x in streamer.put.call_args_list]).tolist() == whole
    assert len(llama[1].forward.functions) == 1


def test_assisted_search_crops_the_cache(llama, uncompiled):
    inputs = {name: x.repeat(1, 3) for name, x in prompts(4).items()}
    model, fast = map(copy.deepcopy, llama)
    check(model, fast, inputs, count=20, prompt_lookup_num_tokens=3)
    assert len(fast.forward.functions) <= 2


def test_a_cache_may_be_kept_copied_and_handed_to_the_original(llama):
    (model, fast), ids = llama, prompts(6)["input_ids"]
    first = fast.generate(ids, max_new_tokens=5, cache=(cache := hf.DynamicCache()))
    assert cache.get_seq_length() == 10
    keys = [(x.keys, x.keys.clone()) for x in cache.layers]
    longer = torch.cat([first, ids], 1)
    expected = model.generate(longer, max_new_tokens=5).tolist()
    for each, kept in [(model, copy.deepcopy(cache)), (fast, copy.deepcopy(cache)), (fast, cache)]:
        assert each.generate(longer, max_new_tokens=5, cache=kept).tolist() == expected
    cache.crop(-20)
    assert fast.generate(ids, max_new_tokens=5, cache=cache).tolist() == first.tolist()
    assert all(torch.equal(*pair) for pair in keys)


def test_a_window_keeps_little_in_any_search(uncompiled, monkeypatch):
    monkeypatch.setattr(buffers, "LEAST_ROOM_AHEAD", 3)
    (model, fast), inputs = built("gemma2"), prompts(40, 31)
    for search in ("greedy", "beams"):
        check(model, fast, inputs, count=20, min_new_tokens=20, **SEARCHES[search])
    repeated = {name: x.repeat(1, 5) for name, x in prompts(4).items()}
    check(model, fast, repeated, count=20, prompt_lookup_num_tokens=3)
    cache = fast.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True).past_key_values
    assert Storage.behind(cache).buffers.spans[9].room < 20


def test_a_narrow_cache_goes_back_and_forth(uncompiled):
    (model, _), ids = built("gemma2", initializer_range=0.1), prompts(30)["input_ids"]
    fast, cache = stepwell.accelerate(model, precision="int8"), hf.DynamicCache(config=model.config)
    expected = model(ids).logits
    for each, start, end in [(fast, 0, 12), (model, 12, 15), (fast, 15, 29), (fast, 29, 30)]:
        logits, right = each(ids[:, start:end], cache=cache).logits, expected[:, start:end]
        assert (logits - right).norm() < 0.01 * right.norm()
        dtype = torch.bfloat16 if each is fast else torch.float32
        assert [(x.dtype, x.shape[2]) for x in held_by(cache)[::2]] == [(dtype, 8), (dtype, end)]


def test_a_call_without_a_cache_returns_one(llama):
    (model, fast), ids = map(copy.deepcopy, llama), prompts(6, 6)["input_ids"]
    ours, theirs = fast(ids), model(ids)
    assert type(ours) is type(theirs) and type(ours.cache) is hf.DynamicCache
    assert_close_overall(ours.logits, theirs.logits)
    following = partial(model, ids[:, :2])
    assert_close_overall(following(cache=ours.cache).logits, following(cache=theirs.cache).logits)


def test_a_hook_on_the_model_runs_once_in_each_step(llama, uncompiled):
    def negate(_module, _args, output):
        output.logits = -output.logits

    model = copy.deepcopy(llama[0])
    model.register_forward_hook(negate)
    check(model, stepwell.accelerate(model), prompts(5, 2))


def test_threads_generate_at_once(llama):
    (model, fast), inputs = llama, [prompts(n, 2) for n in range(3, 9)]
    with ThreadPoolExecutor(3) as threads:
        ours = threads.map(lambda x: fast.generate(**x, max_new_tokens=9).tolist(), inputs)
    assert list(ours) == [model.generate(**x, max_new_tokens=9).tolist() for x in inputs]


def test_a_pickled_model_generates_and_sees_a_changed_weight(uncompiled):
    model, fast = built("llama", num_hidden_layers=1)
    fast, inputs = pickle.loads(pickle.dumps(fast)), prompts(5)
    before = check(model, fast, inputs)
    for each in (model, fast):
        each.lm_head.weight.data.neg_()
    assert check(model, fast, inputs) != before


def test_what_the_step_cannot_take_is_refused(llama):
    fast, inputs = llama[1], prompts(5, 3)
    with pytest.raises(InputError, match="StaticCache"):
        fast.generate(**inputs, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(InputError, match=r"need \[2, 5\]"):
        fast(inputs["input_ids"], inputs["attention_mask"][:, 1:], cache=hf.DynamicCache())
    fast.generate(**inputs, max_new_tokens=2, cache=(cache := hf.DynamicCache()))
    with pytest.raises(InputError, match="for a batch of 1"):
        fast.generate(torch.ones(1, 9, dtype=torch.int64), max_new_tokens=2, cache=cache)
    with pytest.raises(CompileError, match="more than keys and values"):
        built("mamba")[1].generate(**inputs, max_new_tokens=2)


def test_whisper_with_timestamps():
    sizes = {"num_mel_bins": 4, "max_source_positions": 12, "max_target_positions": 40}
    tokens = {"eos_token_id": 200, "pad_token_id": 200, "decoder_start_token_id": 201}
    config = hf.WhisperConfig(**BART | sizes | tokens, begin_suppress_tokens=[200])
    model = randomised(hf.WhisperForConditionalGeneration(config))
    vars(model.generation_config).update(no_timestamps_token_id=202, _from_model_config=False)
    fast, inputs = stepwell.accelerate(model), {"input_features": torch.randn(2, 4, 24)}
    for options in ({}, {"num_beams": 2}):
        tokens = check(model, fast, inputs, return_timestamps=True, **options)
        assert tokens[0][0] > 202
