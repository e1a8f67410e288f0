"""Gets a graph of core ATen operators from torch.export, for each kind of model."""

import inspect
import os
import typing
import warnings
import zipfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import eval_frame
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.utils import _pytree as pytree

from ...errors import CompileError
from ...runtime.forks import COMPILING
from .decompositions import (
    checked_inverses,
    copies_kept,
    custom_operators,
    decompositions,
    identities_as_aliases,
    masks_broadcast,
    refuse_writes_through_expand,
)
from .examples import AxisRequests, prepare_examples
from .exporting import exports
from .failures import explained
from .functions import FunctionModule
from .generated_code import sources_die_with_their_code
from .limits import check_size, tracing_no_further
from .observation import Observation
from .storage import addressed_inputs
from .training import refuse_training_modules, refuse_training_ops


@dataclass(frozen=True)
class Captured:
    given_program: ExportedProgram
    module: torch.nn.Module | None
    """The model itself, unless it came already exported."""
    examples: list[Any] | None
    """The example for each leaf of the arguments."""
    given: list[Any] | None
    """Those examples before any was lengthened."""
    requests: list[AxisRequests] | None
    """What `dynamic_shapes` said about each leaf."""
    addressed: set[int]
    """The leaves that the model calls `as_strided` on."""
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None
    """The examples as they were given, by position and by name."""
    observations: list[Observation] = field(default_factory=list)
    """Each run of the model that the import has relied on."""

    @cached_property
    def program(self) -> ExportedProgram:
        """Decomposed, which takes longer than the export."""
        return _decompose(self.given_program)


def captures(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Generator[Captured]:
    """One graph, and on request others that are less general, in case it does not fit."""
    if isinstance(model, str | os.PathLike):
        model = _load(Path(model))
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise CompileError(
                "An exported program brings its own dynamic shapes. "
                "Give dynamic_shapes to torch.export.export, or compile the model itself."
            )
        check_size(model.graph)
        examples = model.example_inputs and pytree.tree_leaves(model.example_inputs)
        addressed = addressed_inputs(model)
        yield Captured(model, None, examples, None, None, addressed, model.example_inputs)
        return

    module = _as_module(model)
    if not inspect.isfunction(model):  # a function may use only a part of what it names
        refuse_training_modules(module)
    given = prepare_examples(module, args, kwargs, dynamic_shapes)
    with explained("torch.export could not capture the model"):
        for program, examples in exports(module, given):
            if (addressed := addressed_inputs(program)) & given.views:
                raise CompileError(
                    "The model calls as_strided on an input that is a view of another tensor. "
                    "Compiled code sees only the input's own elements.\nPass a contiguous copy."
                )
            yield Captured(
                program,
                module,
                examples.leaves,
                given.leaves,
                given.requests,
                addressed,
                given.arguments,
            )


@contextmanager
def tracing() -> Iterator[None]:
    """What `captures` runs in."""
    with (
        COMPILING,
        warnings.catch_warnings(),
        torch.no_grad(),
        tracing_no_further(),
        sources_die_with_their_code(),
        ExitStack() as stance,
    ):
        # Branches and loops are traced by torch.compile, which the caller may have switched off.
        if eval_frame._stance.stance != "default":
            stance.enter_context(torch.compiler.set_stance("default"))
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # about torch's own code
        warnings.filterwarnings("ignore", "The tensor attribute")  # assignments.py judges those
        yield


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise CompileError(f"There is no file {path}. A model given by path is a .pt2 file.")
    if not zipfile.is_zipfile(path):
        raise CompileError(f"{path} is not a .pt2 file. Write one with torch.export.save.")
    with explained(f"torch.export.load could not read {path}", "Write it with torch.export.save."):
        return torch.export.load(path)


def _as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise CompileError("torch.export cannot read TorchScript. Pass the original model.")
    if isinstance(model, torch.fx.GraphModule):
        check_size(model.graph)
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model) or inspect.isclass(model):
        raise CompileError(
            f"Cannot compile a {type(model).__name__}. Pass an nn.Module, a function, "
            "an fx.GraphModule, an ExportedProgram or the path of a .pt2 file."
        )
    return FunctionModule(model)


def _decompose(program: ExportedProgram) -> ExportedProgram:
    refuse_training_ops(program)
    refuse_writes_through_expand(program)
    with (
        explained("PyTorch could not decompose the exported graph"),
        identities_as_aliases(program),
        masks_broadcast(),
        _quick_set_up(),
        copies_kept(),
    ):
        decomposed, inverses = None, checked_inverses(program)
        if custom := custom_operators(program):
            with suppress(Exception):  # then they stay, and are reported as unsupported
                decomposed = program.run_decompositions(decompositions(inverses | custom))
        decomposed = _remove_effect_tokens(
            decomposed or program.run_decompositions(decompositions(inverses))
        )
    # Decomposing lists the guards anew, and so loses those of a program that came from a file.
    decomposed._guards_code = list(dict.fromkeys(program._guards_code + decomposed._guards_code))
    return decomposed


@contextmanager
def _quick_set_up() -> Iterator[None]:
    """What PyTorch repeats would be most of a small compilation.

    It lists all operators again for each namespace, registers their kernels for a dozen devices,
    and builds a type annotation for each. `typing` caches these, and `collections.abc` does not.
    """
    listing, key = "_materialize_cpp_cia_ops", torch._C.DispatchKey
    with (
        patch.object(export_utils, listing, cache(getattr(export_utils, listing))),
        patch.multiple(
            "torch.export.exported_program",
            _BACKEND_KEYS_TO_OVERRIDE=[key.CPU, key.Meta],
            _AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE=[key.AutogradCPU, key.AutogradMeta],
        ),
        patch("torch._ops.Callable", typing.Callable),
    ):
        yield
