"""Records each question that a trace asks about a dynamic size, with the answer that it got.

Export keeps only the answers that it could not work out from the ranges, and its ranges start at 2.
So `if len(x) > 1` leaves no guard, and the graph is wrong for a size of 1.
"""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ....dialects.source import Source
from ..fx.calls import fake_mode_of
from ..fx.locations import is_users, source_of
from ..torch_compat import comparisons_answered_by, is_size_of_an_input, questions_observed

# PyTorch asks through these where both answers lead to the same values.
_EITHER_WAY = "guard_or_", "statically_known_"
_IN_AN_OPERATOR = {"__torch_dispatch__", "extract_val"}


@dataclass(frozen=True)
class Decision:
    condition: sympy.Basic
    """The condition on sizes that held in the trace."""
    is_branch: bool
    """Whether the model's own code asked. Otherwise an operator did, to find a shape or strides."""
    is_guard: bool
    """Whether export added a guard, because the ranges did not prove the condition."""
    source: Source


class Decisions:
    def __init__(self) -> None:
        self._found: dict[tuple[ShapeEnv, sympy.Basic, bool], Source] = {}
        self.node: Node | None = None
        """The node that is being decomposed, once the trace is over."""

    def recorded(self) -> AbstractContextManager[None]:
        return questions_observed(self._note)

    def _note(self, sizes: ShapeEnv, question: sympy.Basic, answer: Any) -> None:
        if answer is not None and question.free_symbols:
            is_branch, source = (
                (False, source_of(self.node)) if self.node else _asker(sys._getframe(2))
            )
            condition = _condition(question, sympy.sympify(answer))
            self._found.setdefault((sizes, condition, is_branch), source)

    def line_that_fixed_a_size(self) -> Source | None:
        for (_, condition, _), source in reversed(self._found.items()):
            if isinstance(condition, sympy.Eq) and len(condition.free_symbols) == 1 and source.line:
                return source
        return None

    def sizes_found_equal(self) -> set[sympy.Basic]:
        """The sizes that a line of the model compared, and that export then unified."""
        return {
            sizes.replace(symbol)
            for (sizes, condition, is_branch), source in self._found.items()
            if is_branch and source.line and isinstance(condition, sympy.Eq)
            for symbol in condition.free_symbols
            if len(condition.free_symbols) > 1
        }

    def listed(self, program: ExportedProgram) -> list[Decision]:
        """The decisions about the inputs' sizes. Data-dependent ones are asserted in the graph."""
        if (sizes := fake_mode_of(program).shape_env) is None:
            return []
        guards = {sizes.replace(guard.expr): Source() for guard in sizes.guards}
        found = {(x, False): source for x, source in guards.items()}
        found |= {(sympy.Ne(x, 1), True): Source() for x in _behind_ranges_of_data(sizes)}
        for (owner, condition, is_branch), source in self._found.items():
            if owner is sizes:
                key = sizes.replace(condition), is_branch
                found[key] = found[key] if found.get(key, Source()).line else source
        return [
            Decision(condition, is_branch, condition in guards, source)
            for (condition, is_branch), source in found.items()
            if condition.free_symbols
            and all(map(is_size_of_an_input, condition.free_symbols))
            and (is_branch or (condition, True) not in found)
        ]


def _behind_ranges_of_data(sizes: ShapeEnv) -> list[sympy.Symbol]:
    """The input sizes whose minimum of 2 export may have used to bound a data-dependent size.

    After `count // batch >= 1` it asserts `count >= 2`, which a batch of 1 need not meet.
    """
    behind = set[Any]()
    for assertion in (x for some in sizes.deferred_runtime_asserts.values() for x in some):
        symbols = sizes.replace(assertion.expr).free_symbols
        of_inputs = set(filter(is_size_of_an_input, symbols))
        if any(sizes.var_to_range[x].lower > 1 for x in symbols - of_inputs):
            behind |= of_inputs
    return sorted(behind, key=str)


def comparisons_decided() -> AbstractContextManager[None]:
    """Makes each comparison of sizes in the model's own code a branch, which gives a `bool`."""

    def answer(result: Any, file: str) -> Any:
        is_known = isinstance(result, torch.SymBool) and result.node.has_hint()
        return bool(result) if is_known and is_users(file) else result

    return comparisons_answered_by(answer)


def _condition(question: sympy.Basic, answer: sympy.Basic) -> Any:
    if answer in (sympy.true, sympy.false):
        return question if answer else sympy.Not(question)
    return sympy.Eq(question, answer)


def _asker(frame: FrameType | None) -> tuple[bool, Source]:
    """Whether the model's own code asks about a size, and the model's innermost source line."""
    is_branch, is_either_way = True, False
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("_traced_call", "export"):
            return is_branch and code.co_name == "_traced_call", Source()
        if is_users(code.co_filename):
            return is_branch, Source(code.co_filename, frame.f_lineno)
        if code.co_name in _IN_AN_OPERATOR or is_either_way:
            is_branch = False
        is_either_way = code.co_name.startswith(_EITHER_WAY)
        frame = frame.f_back
    return False, Source()
