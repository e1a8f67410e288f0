"""Calls torch.export, on the examples that give a graph for as many sizes as possible.

Export fixes each size that is 1 in the example, those that it derives included.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram

from .assignments import Assignments
from .decompositions import layers_as_loops, masks_broadcast
from .examples import Examples
from .functions import spell_out_keywords
from .limits import TooLarge
from .locations import full_stack_traces

# Six halvings leave more than 1 of this, and it keeps the remainders that they depend on.
_ROOM_TO_SHRINK = 64


def exports(module: torch.nn.Module, given: Examples) -> Iterator[tuple[ExportedProgram, Examples]]:
    """At least one, the most general first. Each is made only when it is asked for."""
    attempts, errors = [given.without_size_one()], []
    if attempts[0] is not given:
        # A lengthened axis may be tied to others, as a cache is to its mask, or have to stay 1.
        attempts += [given.longer(1), *[given] * given.may_be_static]
    for examples in attempts:
        try:
            program = _export(module, examples)
        except TooLarge:
            raise
        except Exception as error:
            errors.append(error)
            continue
        larger = None
        if shrunk := _axes_that_shrink_to_one(program):
            with suppress(Exception):
                larger = _export(module, examples.longer(_ROOM_TO_SHRINK, shrunk))
        if larger is not None and not _axes_that_shrink_to_one(larger):
            yield larger, examples
        yield program, examples
    if len(errors) == len(attempts):
        raise errors[0]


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
