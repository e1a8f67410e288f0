"""Gets a graph of core ATen operators from torch.export, for each kind of model."""

import inspect
import os
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ....errors import CompileError
from ....runtime.forks import COMPILING
from ..decompositions import decompose
from ..decompositions.quantised.dynamic import refuse_static_layers
from ..fx.core import CoreGraph
from ..fx.storage import addressed_inputs
from ..shapes.decisions import Decision, Decisions
from ..state.carrying import State
from ..state.isolation import Original
from ..torch_compat import (
    define_pt2e_operators,
    dynamo_switched,
    pytree,
    sources_die_with_their_code,
    warnings_ignored,
)
from .examples import AxisRequests, Examples, prepare_examples
from .exporting import export, exports
from .failures import explained
from .functions import FunctionModule
from .limits import check_size, tracing_no_further
from .records import as_instances
from .training import refuse_training_modules, refuse_training_ops


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    original: Original | None = None
    """The user's model. None if it came already exported, and then the later fields are empty."""
    given: Examples | None = None
    """The example inputs as they were given, before any was lengthened."""
    state: State = field(default_factory=State)
    recorded: Decisions = field(default_factory=Decisions)

    @cached_property
    def core(self) -> CoreGraph:
        refuse_training_ops(self.program)
        # The bodies of custom operators are traced, and may keep a table in a global.
        borrowing = self.original.borrower.borrowing() if self.original else nullcontext()
        with (
            explained("PyTorch could not decompose the exported graph"),
            borrowing,
            self.recorded.recorded(),
        ):
            return decompose(self.program, partial(setattr, self.recorded, "node"))

    @property
    def module(self) -> torch.nn.Module | None:
        return self.original and self.original.module

    @property
    def examples(self) -> list[Any] | None:
        """The example for each leaf of the arguments, as it was traced."""
        inputs = self.program.example_inputs
        return inputs and pytree.tree_leaves(inputs)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The example inputs as they were given, as `(args, kwargs)`."""
        return as_instances(self.given.arguments) if self.given else self.program.example_inputs

    @property
    def requests(self) -> list[AxisRequests] | None:
        """The `dynamic_shapes` entry of each leaf of the arguments."""
        return self.given and self.given.requests

    @property
    def decisions(self) -> list[Decision]:
        """The trace's decisions about sizes, plus the decomposition's once `core` has been read."""
        return self.recorded.listed(self.program)

    def traced_at(self, shapes: Mapping[int, Sequence[int]]) -> "Captured":
        """Traces the model again, with these shapes for some leaves of the examples."""
        assert self.original is not None and self.given is not None
        examples = self.given.resized_to(shapes)
        with explained("torch.export could not capture the model"):
            trace = export(self.original, examples, replace(self.state, harmless=None))
        return Captured(trace.program, self.original, examples, trace.state, trace.decisions)


def captures(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Generator[Captured]:
    """Yields the model's graph, then lazily less general ones, in case it does not fit."""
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
        refuse_static_layers(module)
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
    """The context for `captures`: the compile lock, no gradients, and the patches to PyTorch."""
    with (
        COMPILING,
        torch.no_grad(),
        tracing_no_further(),
        sources_die_with_their_code(),
        dynamo_switched(is_on=True),
        warnings_ignored(".*LeafSpec"),  # about torch's own code
        warnings_ignored("The tensor attribute"),  # state/ judges those
        warnings_ignored("Pickle, copy, and deepcopy"),  # state/ does so to an `itertools.count`
    ):
        yield


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise CompileError(f"There is no file {path}. A model given by path is a .pt2 file.")
    if not zipfile.is_zipfile(path):
        raise CompileError(f"{path} is not a .pt2 file. Write one with torch.export.save.")
    define_pt2e_operators()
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
