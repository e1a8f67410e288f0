"""Generation and small weights on published models, for `make sweep`. They download 1.3 GB."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import Model, remarks_of

import stepwell

pytestmark = pytest.mark.sweep
GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
_, *PARAGRAPHS = (
    " ".join(part.split())
    for part in Path(__file__).with_name("alice.txt").read_text().split("\n\n")
)
SENTENCES = [x for paragraph in PARAGRAPHS for x in re.split(r"(?<=[.!?]) ", paragraph)]


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_64_greedy_tokens_are_those_of_transformers(name):
    ours, tokenizer = stepwell.LanguageModel(name), hf.AutoTokenizer.from_pretrained(name)
    theirs = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = (
        "Explain in detail why the sky is blue.",
        "Write a long story. It begins",
        PARAGRAPHS[1],
    )
    lengths = []
    for prompt in prompts:
        text = prompt
        if tokenizer.chat_template:
            messages, options = [{"role": "user", "content": prompt}], {"tokenize": False}
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        inputs = tokenizer(text, return_tensors="pt")
        tokens = theirs.generate(**inputs, max_new_tokens=64, do_sample=False)
        lengths.append(len(new := tokens[0, inputs.input_ids.shape[1] :]))
        expected = tokenizer.decode(new, skip_special_tokens=True)
        assert "".join(ours.generate(prompt, max_new_tokens=64)) == expected
    print(f"{name}: {lengths} tokens are equal")
    assert max(lengths) == 64


@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.9999), ("int8", 0.995)])
@torch.no_grad()
def test_minilm_keeps_its_embeddings(precision, least):
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    model = Model(lambda m, ids: m.bert(ids)[0].mean(1), bert=hf.AutoModel.from_pretrained(MINILM))
    inputs = [tokenizer(sentence, return_tensors="pt").input_ids for sentence in SENTENCES]
    compiled = stepwell.compile(model, inputs[0], None, [({1: "seq"},)], precision=precision)
    cosines = [float(F.cosine_similarity(compiled(x).double(), model(x).double())) for x in inputs]
    print(f"{precision}: the least cosine of {len(cosines)} sentences is {min(cosines):.6f}")
    assert min(cosines) >= least
    assert not [remark for remark in compiled.remarks if "stays in float" in remark.message]


@torch.no_grad()
def test_gpt2_keeps_its_perplexity():
    tokens = hf.AutoTokenizer.from_pretrained(GPT2)("\n".join(PARAGRAPHS)).input_ids
    windows = torch.tensor(tokens)[: len(tokens) // 512 * 512].view(-1, 1, 512)
    gpt2 = hf.AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False)
    model = Model(lambda m, ids: m.gpt2(ids).logits[0, :-1], gpt2=gpt2)
    before, after = (
        math.exp(sum(F.cross_entropy(f(x), x[0, 1:]) for x in windows) / len(windows))
        for f in (model, stepwell.compile(model, windows[0], precision="int8"))
    )
    print(f"the perplexity of {windows.numel()} tokens goes from {before:.3f} to {after:.3f}")
    assert after <= 1.02 * before


@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_language_model_gets_all_its_weights_in_int8(name):
    step = stepwell.LanguageModel(name, precision="int8").function
    assert len(remarks_of(step, "quantise-to-int8", True)) >= 50
    assert not remarks_of(step, "quantise-to-int8", False)
