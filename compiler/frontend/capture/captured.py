"""Gets a graph of core ATen operators from torch.export, for each kind of model."""

import inspect
import os
import typing
import warnings
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import eval_frame
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.exported_program import _get_shape_env
from torch.utils import _pytree as pytree

from ....errors import CompileError
from ....runtime.forks import COMPILING
from ..decompositions import (
    checked_inverses,
    copies_kept,
    custom_operators,
    decompositions,
    identities_as_aliases,
    masks_broadcast,
    refuse_writes_through_expand,
)
from ..fx.storage import addressed_inputs
from ..shapes.decisions import Decision, Decisions
from ..state.carrying import State
from ..state.isolation import Original
from .examples import AxisRequests, Examples, prepare_examples
from .exporting import export, exports
from .failures import explained
from .functions import FunctionModule
from .generated_code import sources_die_with_their_code
from .limits import check_size, tracing_no_further
from .training import refuse_training_modules, refuse_training_ops


@dataclass(frozen=True)
class Captured:
    given_program: ExportedProgram
    original: Original | None = None
    """The model itself, unless it came already exported. Then what follows is missing too."""
    given: Examples | None = None
    """The examples before any was lengthened."""
    state: State = field(default_factory=State)
    recorded: Decisions = field(default_factory=Decisions)

    @cached_property
    def program(self) -> ExportedProgram:
        """Decomposed, which takes longer than the export."""
        # It traces the bodies of custom operators, which may keep a table in a global.
        borrowing = self.original.borrower.borrowing() if self.original else nullcontext()
        with borrowing, self.recorded.recorded(is_in_the_model=False):
            return _decompose(self.given_program)

    @property
    def module(self) -> torch.nn.Module | None:
        return self.original and self.original.module

    @property
    def examples(self) -> list[Any] | None:
        """The example for each leaf of the arguments, as it was traced."""
        inputs = self.given_program.example_inputs
        return inputs and pytree.tree_leaves(inputs)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The examples as they were given, by position and by name."""
        return self.given.arguments if self.given else self.given_program.example_inputs

    @property
    def requests(self) -> list[AxisRequests] | None:
        """What `dynamic_shapes` said about each leaf."""
        return self.given and self.given.requests

    @property
    def decisions(self) -> list[Decision]:
        """Those of the decomposition come only once `program` has been made."""
        return self.recorded.listed(_get_shape_env(self.given_program.graph_module))

    def traced_at(self, shapes: Mapping[int, Sequence[int]]) -> "Captured":
        """Another trace of the model, in which some leaves of the examples have other shapes."""
        assert self.original is not None and self.given is not None
        examples = self.given.resized_to(shapes)
        with explained("torch.export could not capture the model"):
            trace = export(self.original, examples, replace(self.state, harmless=None))
        return Captured(trace.program, self.original, examples, trace.state, trace.decisions)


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
        yield Captured(model)
        return

    module = _as_module(model)
    if not inspect.isfunction(model):  # a function may use only a part of what it names
        refuse_training_modules(module)
    original, given = Original(module), prepare_examples(module, args, kwargs, dynamic_shapes)
    with explained("torch.export could not capture the model"):
        for trace in exports(original, given):
            _refuse_views(trace.program, given)
            yield Captured(trace.program, original, given, trace.state, trace.decisions)


def _refuse_views(program: ExportedProgram, given: Examples) -> None:
    if addressed_inputs(program) & given.views:
        raise CompileError(
            "The model calls as_strided on an input that is a view of another tensor. "
            "Compiled code sees only the input's own elements.\nPass a contiguous copy."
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
        warnings.filterwarnings("ignore", "The tensor attribute")  # state/ judges those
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
