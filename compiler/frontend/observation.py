"""Runs the model in PyTorch, and leaves it as it was."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ...runtime.arrays import from_torch, to_torch
from .exporting import unchanged
from .stored import STATE_WRITES

# The kind and the name of each tensor that the model writes.
Writes: TypeAlias = Sequence[Sequence[str]]


def writes_of(program: ExportedProgram) -> Writes:
    specs = program.graph_signature.output_specs
    return [(s.kind.name, s.target or "") for s in specs if s.kind is not OutputKind.USER_OUTPUT]


def run_model(
    model: torch.nn.Module, writes: Writes, args: Any, kwargs: Any, inputs: dict[str, Any]
) -> list[Any]:
    """What the graph should give: the last value of all that is written, and then the results.

    Last comes what else the model has changed. It may at a size of 1, where `contiguous` and
    `reshape` give a view for a copy.
    """
    places = [(OutputKind[kind], name) for kind, name in writes]
    watched = [(x, x.clone()) for x in inputs.values() if torch.is_tensor(x)]
    with unchanged(model):
        for path, module in model.named_modules():  # the model writes to copies, which are dropped
            for key, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[key] = own = buffer.clone()
                    watched.append((own, buffer))
            for key, parameter in module._parameters.items():
                if (OutputKind.PARAMETER_MUTATION, f"{path}.{key}".lstrip(".")) in places:
                    module._parameters[key] = copy.deepcopy(parameter)
        before = _named(model, places, inputs)
        results = pytree.tree_leaves(model(*args, **kwargs))
        written = _named(model, places, inputs)
    others = [(x, old) for x, old in watched if not any(x is known for known in before)]
    return written + results + [x for x, old in others if _differs(x, old)]


def _named(
    model: torch.nn.Module, places: Sequence[tuple[OutputKind, str]], inputs: Mapping[str, Any]
) -> list[Any]:
    return [attrgetter(x)(model) if kind in STATE_WRITES else inputs[x] for kind, x in places]


def _differs(new: torch.Tensor, old: torch.Tensor) -> bool:
    if new.layout is not torch.strided or new.shape != old.shape or not new.is_cpu:
        return False
    return bool(((new != old) & ((new == new) | (old == old))).any())  # NaN may stay NaN


@dataclass(frozen=True)
class Observation:
    """What the model gave on some inputs. Its graph does not tell, at sizes not traced."""

    inputs: Mapping[int, np.ndarray]
    """By leaf of the arguments."""
    writes: Writes
    digest: str

    def is_repeated(
        self, model: torch.nn.Module, program: ExportedProgram, examples: list[Any]
    ) -> bool:
        leaves = list(examples)
        for leaf, array in self.inputs.items():
            leaves[leaf] = to_torch(array.copy())
        return observe(model, program, self.writes, leaves)[1].digest == self.digest


def observe(
    model: torch.nn.Module, program: ExportedProgram, writes: Writes, leaves: list[Any]
) -> tuple[list[Any] | None, Observation]:
    """There are no values if the model fails."""
    inputs = {n: from_torch(x).copy() for n, x in enumerate(leaves) if torch.is_tensor(x)}
    specs, call = program.graph_signature.input_specs, program.call_spec.in_spec
    names = (spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT)
    assert call is not None
    args, kwargs = pytree.tree_unflatten(leaves, call)
    try:
        values = run_model(model, writes, args, kwargs, dict(zip(names, leaves, strict=True)))
        digest = repr([digest_of(x) if torch.is_tensor(x) else x for x in values])
    except Exception:
        values, digest = None, ""
    return values, Observation(inputs, writes, digest)


def digest_of(tensor: torch.Tensor) -> str:
    data = np.ascontiguousarray(from_torch(tensor)).reshape(-1).view(np.uint8)
    return f"{tensor.dtype}{list(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"
