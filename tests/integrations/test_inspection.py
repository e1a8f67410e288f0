"""`profile` and `report` on an accelerated model."""

import json
import pickle
import re
from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from small_models import FC, net
from support import Model, assert_matches
from torch import nn

import stepwell


def functions_in(file):
    data = re.search(r'type="application/json">(.*?)</script>', file.read_text())[1]
    return {function["title"]: function for function in json.loads(data)["functions"]}


def test_a_plain_module(tmp_path):
    model, x = net()
    fast = stepwell.accelerate(model)
    with pytest.raises(stepwell.Error, match="nothing to time"):
        fast.report(tmp_path / "a.html")
    first = fast.profile(torch.randn(50, 24)).kernels[0]
    assert (first.source, first.function, first.flops) == (FC, "Net", 2 * 50 * 24 * 24 + 50 * 24)
    assert_matches(fast, model, x)
    assert len(fast.forward.functions) == 1

    fast.report(file := tmp_path / "a.html")
    assert all(kernel["seconds"] for kernel in functions_in(file)["Net"]["kernels"])
    copy = pickle.loads(pickle.dumps(fast))
    assert copy.profile.module is copy and not hasattr(model, "profile")


def test_a_profile_is_one_call_of_a_model_with_state():
    fast = stepwell.accelerate(Model(lambda m, x: m.count.add_(1) * x, count=torch.zeros(())))
    fast.profile(torch.ones(3))
    assert fast.count == 1


def test_a_holder_gets_the_methods_whose_names_it_does_not_use():
    @dataclass(frozen=True)
    class Service:
        model: nn.Module
        profile: str = "production"

    fast = stepwell.accelerate(Service(nn.Linear(3, 3).eval()))
    assert fast.profile == "production" and callable(fast.report)


def test_generate_is_the_sum_of_its_calls_to_each_function(tmp_path):
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=32)
    fast = stepwell.accelerate(hf.GPT2LMHeadModel(config).eval())
    ids, options = torch.tensor([[1, 2, 3]]), {"min_new_tokens": 4, "max_new_tokens": 4}

    def job():
        return fast.generate(ids, **options), fast.lm_head(torch.ones(5, 16))

    profile = fast.profile(job)
    calls = {k.function: k.calls for k in profile.kernels if k.name.startswith("matmul")}
    assert calls == {"GPT2LMHeadModel step": 4, "Linear": 1}
    assert "function" in str(profile) and "the sum of 5 calls" in str(profile)
    fast.report(file := tmp_path / "a.html", job)
    assert functions_in(file).keys() >= calls.keys()
