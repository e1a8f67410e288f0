"""Calls torch.export, on the examples that give a graph for as many sizes as possible.

Export fixes each size that is 1 in the example, those that it derives included.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import ExportedProgram

from ..decompositions import custom_operators, layers_as_loops, masks_broadcast
from ..fx.locations import full_stack_traces
from ..shapes.decisions import Decisions
from ..state.carrying import CarriedState, State, TraceAgain
from ..state.isolation import Original, other_threads_untraced
from .examples import Examples
from .functions import spell_out_keywords
from .limits import TooLarge

# Six halvings leave more than 1 of this, and it keeps the remainders that they depend on.
_ROOM_TO_SHRINK = 64


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    examples: Examples
    state: State
    decisions: Decisions


def exports(original: Original, given: Examples) -> Iterator[Trace]:
    """At least one, the most general first. Each is made only when it is asked for."""
    attempts, errors = [given.without_size_one()], []
    if attempts[0] is not given:
        # A lengthened axis may be tied to others, as a cache is to its mask, or have to stay 1.
        attempts += [given.longer(1), *[given] * given.may_be_static]
    for examples in attempts:
        try:
            trace = export(original, examples, State())
        except TooLarge:
            raise
        except Exception as error:
            errors.append(error)
            continue
        larger = None
        if shrunk := _axes_that_shrink_to_one(trace.program):
            with suppress(Exception):
                larger = export(original, examples.longer(_ROOM_TO_SHRINK, shrunk), trace.state)
        if larger is not None and not _axes_that_shrink_to_one(larger.program):
            yield larger
        yield trace
    if len(errors) == len(attempts):
        if _has_fixed_a_size(errors[0]):  # `x[1:]` does so if the example has a length of 2
            with suppress(Exception):
                yield export(original, given.longer(_ROOM_TO_SHRINK), State())
        raise errors[0]


def _has_fixed_a_size(error: Exception) -> bool:
    return isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION


def _axes_that_shrink_to_one(program: ExportedProgram) -> set[int]:
    ones = (code for code in program._guards_code if re.search(r"^[^%]*//[^%]* == [01]$", code))
    return {int(axis) for code in ones for axis in re.findall(r"size\(\)\[(\d+)\]", code)}


def export(original: Original, examples: Examples, state: State) -> Trace:
    """Traces copies of the model, until one has shown nothing new about its state."""
    while True:
        try:
            return _export_a_copy(original, examples, state)
        except TraceAgain as again:
            state = again.state
        except UserError as error:
            left_open = examples.with_ranges_left_open()
            is_same = repr(left_open.dynamic_shapes) == repr(examples.dynamic_shapes)
            if not _has_fixed_a_size(error) or is_same:
                raise
            try:
                return export(original, left_open, state)
            except Exception:
                raise error from None


def _export_a_copy(original: Original, examples: Examples, state: State) -> Trace:
    decisions = Decisions()
    with (
        original.copy_to_trace() as copy,
        other_threads_untraced(),
        full_stack_traces(),
        layers_as_loops(module := copy.module),
        masks_broadcast(),
        decisions.recorded(is_in_the_model=True),
    ):
        carried = CarriedState(module, copy.outside, original.borrower, state)
        if examples.dynamic_shapes is not None:
            spell_out_keywords(module, examples.arguments[1])
        program = torch.export.export(
            module, *examples.arguments, dynamic_shapes=examples.dynamic_shapes
        )
        copy.reached.extend(custom_operators(program).values())
    return Trace(program, examples, carried.state, decisions)
