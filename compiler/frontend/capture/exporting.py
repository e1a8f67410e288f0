"""Calls torch.export, on the examples that give a graph for as many sizes as possible.

Export fixes each size that is 1 in the example, those that it derives included.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ....errors import CompileError
from ..decompositions import custom_operators
from ..decompositions.counting import masks_broadcast
from ..decompositions.quantised.prepacked import weights_unpacked
from ..fx.calls import draws_random_numbers, user_inputs
from ..fx.layouts import formula_of
from ..fx.locations import blame, full_stack_traces
from ..shapes.decisions import Decisions, comparisons_decided
from ..shapes.expressions import as_python
from ..state.carrying import CarriedState, State, TraceAgain
from ..state.isolation import Original
from ..torch_compat import is_constraint_violation, other_threads_untraced, seeding_replaced
from .equal_calls import equal_calls_traced_once
from .examples import Examples, name_of_size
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
    """Lazily yields one or more traces of the model, the most general first."""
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
        if names := _names_found_equal(trace):
            with suppress(Exception):  # the model may need them equal
                yield export(original, examples.with_distinct(names), trace.state)
        larger = None
        if shrunk := _axes_that_shrink_to_one(trace):
            with suppress(Exception):
                larger = export(original, examples.longer(_ROOM_TO_SHRINK, shrunk), trace.state)
        if larger is not None and not _axes_that_shrink_to_one(larger):
            yield larger
        yield trace
    if len(errors) == len(attempts):
        if is_constraint_violation(errors[0]):  # `x[1:]` does so if the example has a length of 2
            with suppress(Exception):
                yield export(original, given.longer(_ROOM_TO_SHRINK), State())
        raise errors[0]


def _axes_that_shrink_to_one(trace: Trace) -> set[int]:
    """The positions of the axes whose example size is so small that a division gives 0 or 1."""
    guards = (x.condition for x in trace.decisions.listed(trace.program) if x.is_guard)
    ones = (x for x in guards if isinstance(x, sympy.Eq) and x.rhs in (0, 1))
    symbols = {
        s
        for x in ones
        if "//" in (text := as_python(x)) and "%" not in text
        for s in x.free_symbols
    }
    inputs = (x.meta["val"] for x in trace.program.graph.find_nodes(op="placeholder"))
    axes = (
        axis for x in inputs if torch.is_tensor(x) for axis in enumerate(map(formula_of, x.shape))
    )
    return {position for position, extent in axes if extent in symbols}


def _names_found_equal(trace: Trace) -> list[object]:
    """The named sizes that the model has compared with another, and that the example made equal."""
    equal, names = trace.decisions.sizes_found_equal(), dict[Any, dict[object, None]]()
    for input, requests in zip(user_inputs(trace.program), trace.examples.requests, strict=True):
        for axis, request in requests.items():
            extent = formula_of(input.meta["val"].shape[axis])
            if extent in equal and (name := name_of_size(request)):
                names.setdefault(extent, {})[name] = None
    return [name for same in names.values() for name in list(same)[1:]]


def export(original: Original, examples: Examples, state: State) -> Trace:
    try:
        return _export_until_settled(original, examples, state)
    except TypeError as error:
        if "SymBool" not in str(error):
            raise
    with comparisons_decided():
        return _export_until_settled(original, examples, state)


def _export_until_settled(original: Original, examples: Examples, state: State) -> Trace:
    """Traces copies of the model, until one has shown nothing new about its state."""
    while True:
        try:
            return _export_a_copy(original, examples, state)
        except TraceAgain as again:
            state = again.state
        except Exception as error:
            left_open = examples.with_ranges_left_open()
            is_same = repr(left_open.dynamic_shapes) == repr(examples.dynamic_shapes)
            if not is_constraint_violation(error) or is_same:
                raise
            try:
                return export(original, left_open, state)
            except Exception:
                raise error from None


def _export_a_copy(original: Original, examples: Examples, state: State) -> Trace:
    decisions, seeded, seed = Decisions(), list[bool](), torch.initial_seed()
    with (
        original.copy_to_trace() as copy,
        other_threads_untraced(),
        full_stack_traces(),
        masks_broadcast(),
        weights_unpacked(),
        equal_calls_traced_once(),
        decisions.recorded(),
        seeding_replaced(lambda: seeded.append(True)),
    ):
        module = copy.module
        carried = CarriedState(
            module, copy.outside, original.borrower, state, examples.tie_named_axes
        )
        if examples.dynamic_shapes is not None:
            spell_out_keywords(module, examples.arguments[1])
        try:
            program = torch.export.export(
                module, *examples.arguments, dynamic_shapes=examples.dynamic_shapes
            )
        except Exception as error:
            if is_constraint_violation(error):
                blame(error, decisions.line_that_fixed_a_size())
            raise
        copy.reached.extend(custom_operators(program).values())
    if (seeded or torch.initial_seed() != seed) and draws_random_numbers(program.graph_module):
        raise CompileError(
            "The model seeds PyTorch's generator, whose numbers compiled code cannot repeat.\n"
            "Keep such fixed numbers in a buffer, or seed outside the model."
        )
    return Trace(program, examples, carried.state, decisions)
