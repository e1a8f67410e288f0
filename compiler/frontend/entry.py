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
from .capture.captured import Captured, captures, tracing
from .comparison.agreement import require_agreement
from .importer.function import import_graph
from .importer.interface import Interface
from .shapes.served import Served, served_sizes
from .shapes.sizes import Sizes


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


@dataclass(frozen=True)
class Imported:
    captured: Captured
    module: ModuleOp
    signature: Signature
    served: Served
    takes_the_examples: bool


def import_best(exports: Exports, compilation: Compilation) -> Imported:
    misfits: list[Imported] = []
    for captured in exports:
        chosen = _import(captured, compilation.weights)
        if chosen.takes_the_examples:
            break
        misfits.append(chosen)
    else:
        chosen = misfits[0]
    compilation.remarks += chosen.served.remarks
    return chosen


def compare_with_the_model(imported: Imported) -> list[Remark]:
    first, served = imported.captured, imported.served
    remarks = require_agreement(first, served.smallest)
    for variant in (region.captured for region in served.variants):
        remarks += require_agreement(variant)
    return remarks


def _import(captured: Captured, weights: Weights) -> Imported:
    interface = Interface(captured)
    sizes = Sizes(captured, interface.inputs)
    served = served_sizes(captured, interface.inputs, sizes)
    function = import_graph(captured, interface.inputs, sizes, served, weights)
    function.sizes = SizesAttr(tuple(sizes.ranges.values()))
    variants = [region.captured.program for region in served.variants]
    signature, given = interface.signature(function, sizes, variants), captured.given
    fits = given is None or _takes(
        signature, function, [given.leaves[x.leaf].shape for x in interface.inputs]
    )
    return Imported(captured, ModuleOp([function]), signature, served, fits)


def _takes(signature: Signature, function: FuncOp, shapes: list[tuple[int, ...]]) -> bool:
    try:
        sizes = {Var(size.name, is_size=True): n for size, n in signature.solve(shapes).items()}
    except InputError:
        return False
    known = (op for op in function.block.ops if isinstance(op, RequireOp) and op.is_known_ahead)
    return all(op.slack.data[0].evaluate(sizes) >= 0 for op in known)
