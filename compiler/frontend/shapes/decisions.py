"""Records each question that a trace asks about a dynamic size, with the answer that it got.

Export keeps only the answers that it could not work out from the ranges, and its ranges start at 2.
So `if len(x) > 1` leaves no guard, and the graph is wrong for a size of 1.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest.mock import patch

import sympy
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ....dialects.source import Source
from ..fx.locations import is_users

# PyTorch asks through these where both answers lead to the same values.
_EITHER_WAY = "guard_or_", "statically_known_"
_IN_AN_OPERATOR = {"__torch_dispatch__", "extract_val"}


@dataclass(frozen=True)
class Decision:
    condition: sympy.Basic
    """What held in the trace."""
    is_branch: bool
    """Whether the model's own code asked. Otherwise an operator did, to find a shape or strides."""
    is_guard: bool
    """Whether export could not tell from the ranges that it holds."""
    source: Source


class Decisions:
    def __init__(self) -> None:
        self._found: dict[tuple[ShapeEnv, sympy.Basic, bool], Source] = {}

    @contextmanager
    def recorded(self, is_in_the_model: bool) -> Iterator[None]:
        evaluate, known = ShapeEnv.evaluate_expr, symbolic_shapes._static_eval_sym_bool
        tracer = threading.get_ident()

        def note(sizes: ShapeEnv, question: sympy.Basic, answer: Any) -> None:
            if threading.get_ident() == tracer and answer is not None and question.free_symbols:
                is_branch, source = _asker(sys._getframe(2))
                condition = _condition(question, sympy.sympify(answer))
                self._found.setdefault((sizes, condition, is_branch and is_in_the_model), source)

        def evaluate_and_note(sizes: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
            note(sizes, question, answer := evaluate(sizes, question, *args, **kwargs))
            return answer

        def know_and_note(question: Any) -> bool | None:
            note(question.node.shape_env, question.node.expr, answer := known(question))
            return answer

        with (
            patch.object(ShapeEnv, "evaluate_expr", evaluate_and_note),
            patch.object(symbolic_shapes, "_static_eval_sym_bool", know_and_note),
        ):
            yield

    def listed(self, sizes: ShapeEnv | None) -> list[Decision]:
        """Those about the inputs' sizes. What depends on data is asserted in the graph."""
        if sizes is None:
            return []
        guards = {sizes.replace(guard.expr): Source() for guard in sizes.guards}
        found = {(x, False): source for x, source in guards.items()}
        for (owner, condition, is_branch), source in self._found.items():
            if owner is sizes:
                key = sizes.replace(condition), is_branch
                found[key] = found[key] if found.get(key, Source()).line else source
        return [
            Decision(condition, is_branch, condition in guards, source)
            for (condition, is_branch), source in found.items()
            if condition.free_symbols
            and all(symbol_is_type(x, SymT.SIZE) for x in condition.free_symbols)
            and (is_branch or (condition, True) not in found)
        ]


def _condition(question: sympy.Basic, answer: sympy.Basic) -> Any:
    if answer in (sympy.true, sympy.false):
        return question if answer else sympy.Not(question)
    return sympy.Eq(question, answer)


def _asker(frame: FrameType | None) -> tuple[bool, Source]:
    """Whether it is the model's own code that asks, and the innermost line of that."""
    is_branch, is_either_way = True, False
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("_traced_call", "export", "run_decompositions"):
            return is_branch and code.co_name == "_traced_call", Source()
        if is_users(code.co_filename):
            return is_branch, Source(code.co_filename, frame.f_lineno)
        if code.co_name in _IN_AN_OPERATOR or is_either_way:
            is_branch = False
        is_either_way = code.co_name.startswith(_EITHER_WAY)
        frame = frame.f_back
    return False, Source()
