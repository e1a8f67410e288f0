"""The compile cache's key for a step, computed without export, which would slow a warm start."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from ...compiler.frontend.capture.fingerprint import digests_of
from ...compiler.frontend.decompositions.quantised.prepacked import contents_of, is_prepacked
from ...compiler.frontend.state.slots import PRIMITIVES, is_one_value, slots_of
from ...compiler.frontend.torch_compat import pytree
from .executed_code import digest_of_code
from .step import Call

# Neither where a model lies nor how it chooses its tokens bears on the step.
_NO_PART_OF_IT = {"name_or_path", "_name_or_path", "_commit_hash", "generation_config"}


def identity_of(step: Call, examples: Sequence[Any]) -> str:
    """A digest of the step's attributes, its code, and its results on inputs of these shapes."""
    noise = torch.Generator().manual_seed(0)

    def neutral(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.rand(tensor.shape, generator=noise).to(tensor.dtype)
        return torch.ones_like(tensor)

    def run() -> list[torch.Tensor]:
        return [x for example in examples for x in step(*example)]

    examples = pytree.tree_map(neutral, examples)
    results = run()  # whatever is computed once and then remembered is out of the way now
    held = _held_by(step)
    tensors = {id(x): x for x in held.values() if torch.is_tensor(x)}
    digests = dict(zip(tensors, digests_of(tensors.values()), strict=True))
    facts = [
        (transformers.__version__, str(step.structure), step.interface),
        [(x.dtype, x.shape) for x in pytree.tree_leaves(examples)],
        sorted((path, digests.get(id(x)) or _described(x)) for path, x in held.items()),
        digest_of_code(run, map(type, step.modules())),
        digests_of(results),
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _held_by(step: Call) -> dict[str, Any]:
    """Each value that `step` holds, by path. Hooks are renumbered, as PyTorch's ids are global."""
    numbers: dict[str, int] = {}

    def renumbered(hook: re.Match[str]) -> str:
        return f"{hook[1]}[{numbers.setdefault(hook[2], len(numbers))}]"

    return {
        re.sub(r"(_hooks\w*)\[(\d+)\]", renumbered, path): slot.value
        for path, slot in slots_of(step).items()
        if _NO_PART_OF_IT.isdisjoint(path.split("."))
    }


def _described(value: Any) -> str:
    """A description of `value` that is the same in any process.

    Other objects are described by name alone, since their parts have slots of their own.
    """
    if type(value) in PRIMITIVES or is_one_value(value):
        return ascii(value)
    if is_prepacked(value):
        return ascii(digests_of(contents_of(value).tensors().values()))
    if isinstance(value, set | frozenset):
        return ascii(sorted(map(_described, value)))
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__} {getattr(value, '_name_', '')}"
