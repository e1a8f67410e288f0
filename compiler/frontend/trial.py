"""Runs the exported graph in PyTorch, at sizes that export has not vouched for.

Each tensor must get the shape that its type promises, and the results must be the model's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Interpreter, Node

from ...dialects.index import Var
from ...dialects.source import Source
from .calls import Unsupported
from .capture import Captured
from .examples import resized
from .inputs import TensorInput
from .locations import source_of
from .observation import observe, writes_of
from .sizes import Sizes, as_affine

# Of the largest output. Decomposed operators round differently, and a deep model adds that up.
_SURELY_ROUNDING, _PERHAPS_ROUNDING = 1e-5, 1e-3
_FAILS = "PyTorch fails at that size"


class Differs(Exception):
    def __init__(self, why: str, source: Source) -> None:
        self.why, self.source = why, source


@dataclass
class Trial:
    captured: Captured
    inputs: Sequence[TensorInput]
    sizes: Sizes
    _known: dict[object, Differs | None] = field(default_factory=dict)

    def difference(self, chosen: Mapping[str, int]) -> Differs | None:
        """What goes wrong, if anything. The other sizes are those of the example."""
        if (key := frozenset(chosen.items())) not in self._known:
            try:
                self._known[key] = self._compare(chosen)
            except Differs as found:
                self._known[key] = Differs(found.why, found.source)  # without its tensors
        return self._known[key]

    def _compare(self, chosen: Mapping[str, int]) -> Differs | None:
        error, source = self._error_at(chosen)
        if error <= _SURELY_ROUNDING or (
            error <= _PERHAPS_ROUNDING and error <= 10 * self._usual_error
        ):
            return None
        return Differs("the model then differs from its exported graph", source)

    @cached_property
    def _usual_error(self) -> float:
        return self._error_at({})[0]

    def _error_at(self, chosen: Mapping[str, int]) -> tuple[float, Source]:
        captured, inputs, sizes = self.captured, self.inputs, self.sizes
        if not captured.examples:
            raise Differs("the exported program has no example inputs to try it with", Source())
        program, leaves = captured.program, list(captured.examples)
        values = _example_sizes(leaves, inputs, sizes)
        values |= {Var(name, is_size=True): value for name, value in chosen.items()}
        for input in inputs:
            shape = (sizes.of(extent).evaluate(values) for extent in input.node.meta["val"].shape)
            leaves[input.leaf] = _stirred(
                resized(leaves[input.leaf], [max(int(n), 0) for n in shape])
            )

        checker = _ShapeChecker(program.graph_module, sizes, values)
        try:
            with torch.no_grad():
                given, stored = iter(leaves), {**program.state_dict, **program.constants}
                specs = program.graph_signature.input_specs
                operands = [stored[spec.target] if spec.target else next(given) for spec in specs]
                results = checker.run(*operands, enable_io_processing=False)
        except Exception as error:  # whatever goes wrong at size 1 is a reason to leave it out
            why = error.why if isinstance(error, Differs) else _FAILS
            raise Differs(why, checker.source) from error
        if captured.module is None:
            return 0, checker.source
        expected, observation = observe(captured.module, program, writes_of(program), leaves)
        captured.observations.append(observation)
        if expected is None:
            raise Differs(_FAILS, checker.source)
        errors = map(_error, results, expected) if len(results) == len(expected) else [math.inf]
        return max(errors, default=0), checker.source


def _stirred(example: torch.Tensor) -> torch.Tensor:
    """Examples are often all zeros or all ones, on which different formulas agree."""
    stirred = example.detach().clone(memory_format=torch.contiguous_format)
    if stirred.is_floating_point():
        stirred += torch.rand(stirred.shape, generator=torch.Generator().manual_seed(0))
    return stirred


def _example_sizes(
    leaves: list[Any], inputs: Sequence[TensorInput], sizes: Sizes
) -> dict[Var, int]:
    values: dict[Var, int] = {}
    for input in inputs:
        shapes = input.node.meta["val"].shape, leaves[input.leaf].shape
        for symbolic, extent in zip(*shapes, strict=True):
            if (found := as_affine(sizes.of(symbolic))) is not None:
                size, scale, offset = found
                values[size] = (extent - offset) // scale
    return values


class _ShapeChecker(Interpreter):
    def __init__(self, module: torch.fx.GraphModule, sizes: Sizes, values: dict[Var, int]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.sizes, self.values, self.source = sizes, values, Source()

    def run_node(self, n: Node) -> Any:
        if n.op == "call_function":
            self.source = source_of(n)
        result = super().run_node(n)
        if isinstance(result, torch.Tensor):
            promised = n.meta["val"].shape
            if len(promised) != result.ndim or not all(map(self._is, promised, result.shape)):
                raise Differs(f"{n.target} then gives the shape {list(result.shape)}", self.source)
        return result

    def _is(self, promised: Any, extent: int) -> bool:
        try:
            return self.sizes.of(promised).evaluate(self.values) == extent
        except Unsupported:  # it is found during the call
            return True


def _error(ours: Any, theirs: Any) -> float:
    """The largest difference over the largest value, beyond a few roundings of the result."""
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        return 0 if type(ours) is type(theirs) and ours == theirs else math.inf
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return math.inf
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    if not theirs.is_floating_point() or not differs.any():
        return math.inf if differs.any() else 0
    error = (ours - theirs)[differs].double().abs().max() / theirs.nan_to_num(0, 0, 0).abs().max()
    return float(error.nan_to_num(math.inf, math.inf)) - 4 * torch.finfo(theirs.dtype).eps
