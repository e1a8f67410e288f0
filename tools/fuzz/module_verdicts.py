"""Compiles a drawn module, calls it several times in a row, and checks that it is unchanged."""

from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from modules import Module
from verdicts import Verdict, judged

import stepwell

_TOLERANCE = 1e-4


def judge_module(module: Module) -> Verdict:
    model, variables = module.build()
    before = _contents([model, variables])
    verdict = judged(lambda: _judge(module, model))
    if _contents([model, variables]) != before:
        return Verdict("wrong", "the model has changed")
    for cached in (x for x in variables.values() if hasattr(x, "cache_info")):
        if type(cached(3)) is not torch.Tensor:
            return Verdict("wrong", "a cached function has kept a tensor of the tracer")
    if "refused" in verdict.outcome and not any(x.may_be_refused for x in module.parts):
        return Verdict("wrong", f"it has to be served: {verdict.detail}")
    return verdict


def _judge(module: Module, model: torch.nn.Module) -> Verdict:
    example = getattr(torch, module.example)(*module.sizes[0], 3)
    compiled = stepwell.compile(model, example, None, module.dynamic_shapes, cache=False)
    (eager, _), refusal = module.build(), None
    for call, sizes in enumerate(module.sizes):
        x = torch.randn(*sizes, 3)
        try:
            ours = compiled(x)
        except stepwell.InputError as error:
            refusal = str(error)
            continue
        theirs = eager(x)
        if ours.shape != theirs.shape:
            return Verdict("wrong", f"call {call} gives the shape {list(ours.shape)}")
        error = float((ours - theirs).abs().max())
        if not error <= _TOLERANCE * max(float(theirs.abs().max()), 1):
            return Verdict("wrong", f"call {call} is off by {error:.3g}")
    return Verdict("matching") if refusal is None else Verdict("some sizes refused", refusal)


def _contents(value: Any) -> Any:
    """All that can be seen of a value. It shares no code with the compiler's own listing."""
    if isinstance(value, torch.Tensor):
        return id(value), type(value), type(value) is torch.Tensor and value.tolist()
    if isinstance(value, dict):
        return [(key, _contents(item)) for key, item in value.items() if key != "__builtins__"]
    if isinstance(value, list | tuple | deque):
        return list(map(_contents, value))
    is_drawn_class = isinstance(value, type) and value.__module__ == "random_module"
    if is_drawn_class or isinstance(value, torch.nn.Module | SimpleNamespace):
        return _contents(dict(vars(value)))
    return repr(value)
