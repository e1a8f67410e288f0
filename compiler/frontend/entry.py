"""The frontend's steps, in order."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from ...dialects.graph import FuncOp, RequireOp
from ...dialects.index import Var
from ...errors import CompileError, InputError
from ...lowering.compilation import Remark, Weights
from ...runtime.call.signature import Signature
from .capture.captured import Captured, captures, tracing
from .comparison.agreement import require_agreement
from .importer.function import import_graph
from .importer.interface import Interface
from .importer.stored import StoredTensors
from .shapes.regions import Region, Regions, Wanted
from .shapes.served import served_by
from .shapes.sizes import Sizes
from .shapes.space import Space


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
    """One variant of a model."""

    captured: Captured
    module: ModuleOp
    signature: Signature
    weights: Weights
    remarks: list[Remark]
    smallest: dict[int, list[int]] | None
    """The input shapes with every size at its minimum, if this variant serves those."""


@dataclass(frozen=True)
class Variants:
    imported: list[Imported]
    """The variants. The first serves the examples, once each dynamic size is larger than 1."""
    traces: list[tuple[dict[int, list[int]], Captured | None]]
    """The further traces that the variants depend on, each with its input shapes."""


def import_best(exports: Exports, wanted: Wanted | None = None) -> Variants:
    misfits: list[Variants] = []
    for captured in exports:
        variants = _import_variants(captured, wanted)
        if any(_takes(x, captured) for x in variants.imported):
            return variants
        misfits.append(variants)
    return misfits[0]


def compare_with_the_model(first: Imported) -> None:
    """Checks the first variant against the model in eager PyTorch.

    The other variants are checked as they are imported, since one that differs is only left out.
    """
    first.remarks.extend(require_agreement(first.captured, first.smallest))


def _import_variants(first: Captured, wanted: Wanted | None) -> Variants:
    _ = first.core  # it comes first, since decomposing may fix a size
    interface = Interface(first)
    sizes = Sizes(first, interface.inputs)
    regions = Regions(first, interface.inputs, Space(sizes, interface.inputs), wanted)

    def imported(variant: Region) -> Imported:
        captured, served, weights = variant.captured, served_by(variant, regions, sizes), Weights()
        stored = StoredTensors(captured.core, [x.captured.core for x in regions.variants], weights)
        function = import_graph(captured.core, Interface(captured).inputs, served, stored)
        signature = Interface(captured).signature(function, served, interface.axes(sizes))
        smallest = regions.shapes_at(served.smallest) if served.smallest else None
        module = ModuleOp([function])
        result = Imported(captured, module, signature, weights, served.remarks, smallest)
        if captured is not first:
            compare_with_the_model(result)
        return result

    found: list[Imported] = []
    while len(found) < len(regions.variants):
        variant = regions.variants[len(found)]
        try:
            found.append(imported(variant))
        except CompileError as error:
            if variant.captured is first:
                raise
            regions.drop(variant, error)
            found.clear()  # their messages have promised it
    sizes.require_declared_ranges([x.signature.sizes for x in found])
    return Variants(found, regions.traces)


def _takes(variant: Imported, first: Captured) -> bool:
    """Whether the variant serves the examples as they were given."""
    if first.given is None:
        return True
    shapes = [tuple(x.shape) for x in first.given.leaves if torch.is_tensor(x)]
    try:
        solved = variant.signature.solve(shapes)
    except InputError:
        return False
    sizes = {Var(size.name, is_size=True): n for size, n in solved.items()}
    required = (op for op in FuncOp.of(variant.module).block.ops if isinstance(op, RequireOp))
    return all(op.slack.data[0].evaluate(sizes) >= 0 for op in required if op.is_known_ahead)
