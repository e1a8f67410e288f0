"""Gets a graph of core ATen operators from torch.export, for each kind of model."""

import inspect
import os
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ...errors import CompileError
from .assignments import Assignments
from .examples import AxisRequests, prepare_examples
from .functions import FunctionModule
from .locations import full_stack_traces, user_line_of
from .training import dropout_as_alias, refuse_training_modules, refuse_training_ops

# torch.export works by swapping global state.
_exporting = threading.RLock()


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    module: torch.nn.Module | None
    """The model itself, unless it came already exported."""
    examples: list[Any] | None
    """The example for each leaf of the arguments."""
    requests: list[AxisRequests] | None
    """What `dynamic_shapes` said about each leaf."""


def capture(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Captured:
    with _exporting, warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # about torch's own code
        warnings.filterwarnings("ignore", "The tensor attribute")  # assignments.py judges those
        if isinstance(model, str | os.PathLike):
            model = _load(Path(model))
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise CompileError(
                    "An exported program brings its own dynamic shapes. "
                    "Give dynamic_shapes to torch.export.export, or compile the model itself."
                )
            examples = model.example_inputs and pytree.tree_leaves(model.example_inputs)
            return Captured(_decompose(model), None, examples, None)

        module = _as_module(model)
        if not inspect.isfunction(model):  # a function may use only a part of what it names
            refuse_training_modules(module)
        args, kwargs, dynamic_shapes, requests = prepare_examples(
            module, args, kwargs, dynamic_shapes
        )
        assignments = Assignments(module)
        with (
            _explained("torch.export could not capture the model"),
            unchanged(module),
            assignments.as_writes(),
            full_stack_traces(),
        ):
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        assignments.refuse_lost(program)
        return Captured(_decompose(program), module, pytree.tree_leaves((args, kwargs)), requests)


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise CompileError(f"There is no file {path}. A model given by path is a .pt2 file.")
    if not zipfile.is_zipfile(path):
        raise CompileError(f"{path} is not a .pt2 file. Write one with torch.export.save.")
    with _explained(f"torch.export.load could not read {path}"):
        return torch.export.load(path)


def _as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise CompileError("torch.export cannot read TorchScript. Pass the original model.")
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
    table = torch.export.default_decompositions()
    for whole in (torch.ops.aten.scaled_dot_product_attention, torch.ops.aten.silu):
        table.pop(whole.default)  # their pieces would hide them from the fusions that take them
    with _explained("PyTorch could not decompose the exported graph"), dropout_as_alias(program):
        decomposed = program.run_decompositions(table)
    # Decomposing lists the guards anew, and so loses those of a program that came from a file.
    decomposed._guards_code = list(dict.fromkeys(program._guards_code + decomposed._guards_code))
    return decomposed


@contextmanager
def unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Undo what running the model assigns to its own attributes, such as a cached mask."""
    tables: list[dict[str, Any]] = [
        table
        for module in model.modules()
        for table in (vars(module), module._buffers, module._parameters)
    ]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, saved, strict=True):
            table.update(contents)
            for key in table.keys() - contents.keys():
                del table[key]


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = user_line_of(error)
        if "expected compiled_fn to be GraphModule" in str(error):  # all that PyTorch says of this
            raise CompileError(
                "The model writes to a tensor that shares memory with another of its own.\n"
                "Give each its own memory, with .clone()."
            ) from error
        cause = "\n".join(f"  {line[:300]}" for line in str(error).strip().splitlines()[:4] if line)
        raise CompileError(
            f"{what}{f', at {where}' if where else ''}. {type(error).__name__}:\n{cause}\n"
            "The full error is chained to this one."
        ) from error
