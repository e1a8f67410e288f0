"""Gets a graph of core ATen operators from torch.export, for each kind of model."""

import inspect
import operator
import os
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.utils import _pytree as pytree

from ...errors import CompileError
from .assignments import Assignments
from .decompositions import custom_operators, decompositions, layers_as_loops, masks_broadcast
from .examples import AxisRequests, Examples, prepare_examples
from .failures import explained
from .functions import FunctionModule, spell_out_keywords
from .locations import full_stack_traces
from .storage import addressed_inputs
from .training import dropout_as_alias, refuse_training_modules, refuse_training_ops

# torch.export works by swapping global state.
_exporting = threading.RLock()
# Six halvings leave more than 1 of this, and it keeps the remainders that they depend on.
_ROOM_TO_SHRINK = 64


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    module: torch.nn.Module | None
    """The model itself, unless it came already exported."""
    examples: list[Any] | None
    """The example for each leaf of the arguments."""
    requests: list[AxisRequests] | None
    """What `dynamic_shapes` said about each leaf."""
    addressed: set[int]
    """The leaves that the model calls `as_strided` on."""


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
            return Captured(_decompose(model), None, examples, None, addressed_inputs(model))

        module = _as_module(model)
        if not inspect.isfunction(model):  # a function may use only a part of what it names
            refuse_training_modules(module)
        given = prepare_examples(module, args, kwargs, dynamic_shapes)
        with explained("torch.export could not capture the model"):
            program, examples = _export_for_all_sizes(module, given)
        if (addressed := addressed_inputs(program)) & given.views:
            raise CompileError(
                "The model calls as_strided on an input that is a view of another tensor. Compiled "
                "code sees only the input's own elements.\nPass a contiguous copy."
            )
        return Captured(_decompose(program), module, examples.leaves, examples.requests, addressed)


def _export_for_all_sizes(
    module: torch.nn.Module, given: Examples
) -> tuple[ExportedProgram, Examples]:
    """Export fixes each size that is 1 in the example, those that it derives included."""
    examples = given.without_size_one()
    try:
        program = _export(module, examples)
    except Exception as error:
        if all(map(operator.is_, examples.leaves, given.leaves)):
            raise
        try:  # the lengthened axis may have been tied to others, as a cache is to its mask
            program = _export(module, examples := given.longer(1))
        except Exception:
            raise error from None
    if shrunk := _axes_that_shrink_to_one(program):
        with suppress(Exception):
            larger = _export(module, examples.longer(_ROOM_TO_SHRINK, shrunk))
            program = program if _axes_that_shrink_to_one(larger) else larger
    return program, examples


def _axes_that_shrink_to_one(program: ExportedProgram) -> set[int]:
    ones = (code for code in program._guards_code if re.search(r"^[^%]*//[^%]* == [01]$", code))
    return {int(axis) for code in ones for axis in re.findall(r"size\(\)\[(\d+)\]", code)}


def _export(module: torch.nn.Module, examples: Examples) -> ExportedProgram:
    assignments = Assignments(module)
    try:
        with (
            unchanged(module),
            assignments.as_writes(),
            full_stack_traces(),
            layers_as_loops(module),
            masks_broadcast(),
        ):
            if examples.dynamic_shapes is not None:
                spell_out_keywords(module, examples.arguments[1])
            program = torch.export.export(
                module, *examples.arguments, dynamic_shapes=examples.dynamic_shapes
            )
    except UserError as error:
        left_open = examples.with_ranges_left_open()
        is_about_ranges = error.error_type is UserErrorType.CONSTRAINT_VIOLATION
        if not is_about_ranges or repr(left_open.dynamic_shapes) == repr(examples.dynamic_shapes):
            raise
        try:
            return _export(module, left_open)
        except Exception:
            raise error from None
    assignments.refuse_lost(program)
    return program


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
    with (
        explained("PyTorch could not decompose the exported graph"),
        dropout_as_alias(program),
        masks_broadcast(),
    ):
        decomposed = None
        if custom := custom_operators(program):
            with suppress(Exception):  # then they stay, and are reported as unsupported
                decomposed = program.run_decompositions(decompositions(custom))
        decomposed = _remove_effect_tokens(
            decomposed or program.run_decompositions(decompositions())
        )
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
