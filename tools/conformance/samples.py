"""Takes samples from PyTorch's OpInfo database, and puts those of an entry into one model."""

import copy
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

DTYPES = ("float32", "int64", "bool")
ENTRIES = {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


@dataclass(frozen=True)
class Sample:
    number: int
    """Its place among the entry's samples for this dtype."""
    leaves: list[Any]
    structure: pytree.TreeSpec

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]


class Calls(torch.nn.Module):
    """One call of the operator for each sample. Every tensor is an input, and none a constant."""

    def __init__(self, entry: str, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.call = ENTRIES[entry].op
        self.fill = lambda inputs: [_with(sample, inputs) for sample in samples]
        self.inputs = lambda: tuple(_copy(x) for sample in samples for x in sample.tensors)

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        return [
            self.call(first, *args, **kwargs) for first, args, kwargs in self.fill(iter(inputs))
        ]


def _with(sample: Sample, inputs: Any) -> Any:
    leaves = [next(inputs) if isinstance(x, torch.Tensor) else x for x in sample.leaves]
    return pytree.tree_unflatten(leaves, sample.structure)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, and the same memory around it."""
    return copy.deepcopy(tensor.detach())


def samples_of(entry: str, dtype: str, most: int | None, seed: int) -> list[Sample]:
    op, torch_dtype = ENTRIES[entry], getattr(torch, dtype)
    if not op.supports_dtype(torch_dtype, "cpu"):
        return []
    torch.manual_seed(seed)
    made = op.sample_inputs("cpu", torch_dtype, set_seed=False)
    samples = [
        Sample(number, *pytree.tree_flatten((sample.input, sample.args, sample.kwargs)))
        for number, sample in enumerate(made)
    ]
    if most is None or len(samples) <= most:
        return samples
    chosen = random.Random(f"{seed} {entry} {dtype}").sample(range(len(samples)), most)
    return [samples[number] for number in sorted(chosen)]
