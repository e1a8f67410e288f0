"""Decides whether a dynamic size may be 1.

Export traces as if every dynamic size were at least 2, and records nothing about that. Most graphs
hold at 1 too, but not those from `x.squeeze()`, `x[:, :2]` or `if len(x) == 1`. So the graph is
run at size 1, in PyTorch. Each tensor must get the shape that its type promises, and the results
must be the model's. Otherwise the range starts at 2.

That a derived size, such as a feature map's height, is not 1 is recorded as a guard. It is dropped
after the same trial.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree
from xdsl.rewriter import Rewriter

from ...dialects.graph import RequireOp, SizeRange
from ...dialects.index import Var
from ...dialects.source import Source
from ...lowering.compilation import Remark
from .calls import Unsupported
from .capture import Captured, unchanged
from .examples import resized
from .inputs import TensorInput
from .locations import source_of
from .sizes import Sizes, as_affine
from .stored import STATE_WRITES

_MOST_STEPS_SEARCHED = 1024


class _Differs(Exception):
    def __init__(self, why: str, source: Source) -> None:
        self.why, self.source = why, source


def admit_size_one(captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes) -> list[Remark]:
    """Extends the ranges in `sizes` down to 1 where that is right, and says where it is not."""
    remarks: list[Remark] = []
    admitted: list[str] = []
    for name in (name for name, wanted in sizes.may_be_one.items() if wanted):
        try:
            _try_out(captured, inputs, sizes, {name: 1})
            if admitted:
                _try_out(captured, inputs, sizes, dict.fromkeys([*admitted, name], 1))
        except _Differs as difference:
            message = f'"{name}" cannot be 1: {difference.why}'
            remarks.append(Remark("import", False, message, difference.source.file_and_line))
            continue
        admitted.append(name)
        sizes.ranges[name] = replace(sizes.ranges[name], least=1)
    return remarks


def drop_needless_guards(
    captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes, guards: dict[RequireOp, str]
) -> None:
    """Only with the model at hand: the guard may stand for a branch that the graph lacks."""
    doubted = [
        op
        for op, text in guards.items()
        if re.fullmatch(r"[^%]* != \d+", text) and op.is_known_ahead
    ]
    while doubted and captured.module is not None:
        names = {v.name for op in doubted for v in op.slack.data[0].variables}
        points = _smallest_sizes([sizes.ranges[name] for name in sorted(names)])
        breaks = {op: op.slack.data[0].evaluate(points) < 0 for op in doubted}
        broken = np.flatnonzero(breaks[doubted.pop(0)])
        # The smallest sizes break the most guards at once. The model may need larger ones, though.
        for at in dict.fromkeys([*broken[:1], *broken[-1:]]):
            with suppress(_Differs):
                _try_out(captured, inputs, sizes, {v.name: int(x[at]) for v, x in points.items()})
                for op in (op for op, where in breaks.items() if where[at]):
                    Rewriter.erase_op(op)
                doubted = [op for op in doubted if not breaks[op][at]]
                break


def _smallest_sizes(ranges: Sequence[SizeRange]) -> dict[Var, np.ndarray]:
    steps = np.arange(_MOST_STEPS_SEARCHED)
    return {Var(r.name, is_size=True): np.clip(steps + r.least, None, r.most) for r in ranges}


def _try_out(
    captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes, chosen: dict[str, int]
) -> None:
    if not captured.examples:
        raise _Differs("the exported program has no example inputs to try it with", Source())
    program, leaves = captured.program, list(captured.examples)
    values = _example_sizes(leaves, inputs, sizes)
    values |= {Var(name, is_size=True): value for name, value in chosen.items()}
    for input in inputs:
        shape = (sizes.of(extent).evaluate(values) for extent in input.node.meta["val"].shape)
        leaves[input.leaf] = _stirred(resized(leaves[input.leaf], [max(int(n), 0) for n in shape]))

    assert program.call_spec.in_spec is not None
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    checker = _ShapeChecker(program.graph_module, sizes, values)
    try:
        with torch.no_grad():
            given, stored = iter(leaves), {**program.state_dict, **program.constants}
            specs = program.graph_signature.input_specs
            operands = [stored[spec.target] if spec.target else next(given) for spec in specs]
            results = checker.run(*operands, enable_io_processing=False)
            if captured.module is None:
                return
            by_name = {input.node.name: leaves[input.leaf] for input in inputs}
            expected = _run_model(captured.module, program, args, kwargs, by_name)
    except Exception as error:  # whatever goes wrong at size 1 is a reason to leave it out
        why = error.why if isinstance(error, _Differs) else "PyTorch fails at that size"
        raise _Differs(why, checker.source) from error
    if len(results) != len(expected) or not all(map(_agree, results, expected)):
        raise _Differs("the model then differs from its exported graph", checker.source)


def _run_model(
    model: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any, inputs: dict[str, Any]
) -> list[Any]:
    """What the graph should give: the last value of all that is written, and then the results."""
    specs = program.graph_signature.output_specs
    writes = [(s.kind, s.target or "") for s in specs if s.kind is not OutputKind.USER_OUTPUT]
    with unchanged(model):
        for path, module in model.named_modules():  # the model writes to copies, which are dropped
            for key, buffer in module._buffers.items():
                module._buffers[key] = None if buffer is None else buffer.clone()
            for key, parameter in module._parameters.items():
                if (OutputKind.PARAMETER_MUTATION, f"{path}.{key}".lstrip(".")) in writes:
                    module._parameters[key] = copy.deepcopy(parameter)
        results = pytree.tree_leaves(model(*args, **kwargs))
        written = [
            attrgetter(name)(model) if kind in STATE_WRITES else inputs[name]
            for kind, name in writes
        ]
    return written + results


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
                raise _Differs(f"{n.target} then gives the shape {list(result.shape)}", self.source)
        return result

    def _is(self, promised: Any, extent: int) -> bool:
        try:
            return self.sizes.of(promised).evaluate(self.values) == extent
        except Unsupported:  # it is found during the call
            return True


def _agree(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        return type(ours) is type(theirs) and ours == theirs
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not theirs.is_floating_point() or not theirs.numel():
        return torch.equal(ours, theirs)
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    rounding = max(1e-5, 4 * torch.finfo(theirs.dtype).eps)
    return torch.allclose(ours, theirs, rtol=0, atol=rounding * largest, equal_nan=True)
