"""Decides whether a dynamic size may be 1.

Export traces as if every dynamic size were at least 2, and records nothing about that. Most graphs
hold at 1 too, but not those from `x.squeeze()`, `x[:, :2]` or `if len(x) == 1`. So the graph is
run at size 1, in PyTorch. Each tensor must get the shape that its type promises, and the results
must be the model's. Otherwise the range starts at 2.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from ...dialects.index import Var
from ...dialects.source import Source
from ...lowering.compilation import Remark
from .capture import Captured, unchanged
from .inputs import TensorInput
from .locations import source_of
from .sizes import Sizes
from .stored import STATE_WRITES


class _Differs(Exception):
    def __init__(self, why: str, source: Source) -> None:
        self.why, self.source = why, source


def admit_size_one(captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes) -> list[Remark]:
    """Extends the ranges in `sizes` down to 1 where that is right, and says where it is not."""
    remarks: list[Remark] = []
    admitted: list[str] = []
    for name in (name for name, wanted in sizes.may_be_one.items() if wanted):
        try:
            _try_out(captured, inputs, sizes, [name])
            if admitted:
                _try_out(captured, inputs, sizes, [*admitted, name])
        except _Differs as difference:
            message = f'"{name}" cannot be 1: {difference.why}'
            remarks.append(Remark("import", False, message, difference.source.file_and_line))
            continue
        admitted.append(name)
        sizes.ranges[name] = replace(sizes.ranges[name], least=1)
    return remarks


def _try_out(
    captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes, ones: list[str]
) -> None:
    if not captured.examples:
        raise _Differs("the exported program has no example inputs to try it with", Source())
    program, leaves = captured.program, list(captured.examples)
    values = _example_sizes(leaves, inputs, sizes) | {Var(name, is_size=True): 1 for name in ones}
    for input in inputs:
        shape = (sizes.of(extent).evaluate(values) for extent in input.node.meta["val"].shape)
        leaves[input.leaf] = _stirred(leaves[input.leaf][tuple(map(slice, shape))])

    assert program.call_spec.in_spec is not None
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    checker = _ShapeChecker(program.graph_module, sizes, values)
    try:
        with torch.no_grad():
            operands = program._graph_module_flat_inputs(args, kwargs)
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
            if len((expr := sizes.of(symbolic)).variables) == 1:
                at_zero, at_one = (expr.evaluate({expr.variables[0]: n}) for n in (0, 1))
                values[expr.variables[0]] = (extent - at_zero) // max(at_one - at_zero, 1)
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
            promised = [
                self.sizes.of(extent).evaluate(self.values) for extent in n.meta["val"].shape
            ]
            if promised != list(result.shape):
                raise _Differs(f"{n.target} then gives the shape {list(result.shape)}", self.source)
        return result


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
