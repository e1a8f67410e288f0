"""The frontend's steps, in order."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.graph import FuncOp, RequireOp, SizesAttr
from ...dialects.index import Var
from ...errors import InputError
from ...lowering.compilation import Compilation, Remark, Weights
from ...runtime.signature import Signature
from .capture import Captured, captures, tracing
from .importer import import_graph
from .interface import Interface
from .size_one import drop_needless_guards, extend_ranges
from .sizes import Sizes
from .trial import Trial


class Exports:
    """The graphs of a model, the most general first. Each is made once, when it is asked for."""

    def __init__(self, graphs: Iterator[Captured]) -> None:
        self._graphs, self.made = graphs, list[Captured]()
        self.is_exhausted = False

    def __iter__(self) -> Iterator[Captured]:
        yield from self.made
        for captured in self._graphs:
            self.made.append(captured)
            yield captured
        self.is_exhausted = True


@contextmanager
def exported(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Iterator[Exports]:
    with tracing(), closing(captures(model, args, kwargs, dynamic_shapes)) as graphs:
        yield Exports(graphs)


def import_best(exports: Exports, compilation: Compilation) -> tuple[ModuleOp, Signature, Captured]:
    misfits: list[_Candidate] = []
    for captured in exports:
        chosen = _import(captured, compilation.weights)
        if chosen.takes_the_examples:
            break
        misfits.append(chosen)
    else:
        chosen = misfits[0]
    compilation.remarks += chosen.remarks
    return ModuleOp([chosen.function]), chosen.signature, chosen.captured


@dataclass(frozen=True)
class _Candidate:
    captured: Captured
    function: FuncOp
    signature: Signature
    remarks: list[Remark]
    takes_the_examples: bool


def _import(captured: Captured, weights: Weights) -> _Candidate:
    interface = Interface(captured, captured.program)
    sizes = Sizes(captured, interface.inputs)
    function, guards = import_graph(captured.program, interface.inputs, sizes, weights)
    trial = Trial(captured, interface.inputs, sizes)
    remarks = extend_ranges(trial)
    drop_needless_guards(trial, guards)
    function.sizes = SizesAttr(tuple(sizes.ranges.values()))
    signature, given = interface.signature(function, sizes), captured.given
    fits = given is None or _takes(
        signature, function, [given[x.leaf].shape for x in interface.inputs]
    )
    return _Candidate(captured, function, signature, remarks, fits)


def _takes(signature: Signature, function: FuncOp, shapes: list[tuple[int, ...]]) -> bool:
    try:
        sizes = {Var(size.name, is_size=True): n for size, n in signature.solve(shapes).items()}
    except InputError:
        return False
    known = (op for op in function.block.ops if isinstance(op, RequireOp) and op.is_known_ahead)
    return all(op.slack.data[0].evaluate(sizes) >= 0 for op in known)
