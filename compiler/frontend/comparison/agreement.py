"""Compares a captured graph with the model on the example, so that a fault of export is an error.

Both run in PyTorch, several times in a row, since a call shows what the last has left behind.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ....errors import CompileError
from ....lowering.compilation import Remark
from ....runtime.call.arrays import as_plain_tensor
from ....runtime.threads.quotas import usable_bytes
from ..capture.captured import Captured
from ..capture.examples import own_copy, resized
from ..capture.faithful import autocast_restored
from ..capture.records import as_instances, as_records
from ..fx.core import CoreGraph
from ..fx.locations import user_line_of
from ..fx.storage import memory_of
from ..shapes.history import require_no_history
from ..torch_compat import pytree, without_subclass_functions
from .eager import running_eagerly
from .interpreter import run_graph

# Of an output's largest value. The coarsest float type in the graph decides.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4
# A larger difference is still rounding if one this many times smaller comes from rounding alone.
_MARGIN, _ROUNDINGS_TRIED = 30, 3
# The model and the graph each hold several tensors at once, and eager PyTorch fuses none away.
_TENSORS_AT_ONCE = 8
_DTYPE_WORDS = "dtype", "scalar type", "input type", "same type"


def require_agreement(
    captured: Captured, smallest: Mapping[int, list[int]] | None = None
) -> list[Remark]:
    """Raises a `CompileError` unless the graph and the model agree on the example.

    Returns a remark if PyTorch cannot run the model on the example, so that nothing is compared.
    The last call has the `smallest` shapes, where a model may hide a path from export.
    """
    if captured.original is None or captured.examples is None:
        return []
    core = captured.core
    inputs = (x.nbytes for x in captured.examples if isinstance(x, torch.Tensor))
    largest = max([*inputs, *map(_bytes_of, core.graph.nodes)])
    if _TENSORS_AT_ONCE * largest > usable_bytes():
        return [_remark(f"since PyTorch has no room for tensors of {largest:,} bytes", None)]
    stirred = list(map(_stirred, captured.examples))
    is_same = all(map(operator.is_, stirred, captured.examples))
    calls = [captured.examples, *[stirred] * (1 if is_same else 2)]
    needed = len(calls)
    if smallest:
        calls.append(
            [resized(x, smallest[n]) if n in smallest else x for n, x in enumerate(stirred)]
        )
    expected: list[list[Any]] = []
    try:
        with running_eagerly(captured) as model:
            for leaves in calls:
                args, kwargs = _arguments(captured.program, inputs := list(map(own_copy, leaves)))
                with autocast_restored():
                    results = pytree.tree_leaves(as_records(model(*args, **kwargs)))
                expected.append(_snapshot(results) + _as_left(inputs, leaves))
                del args, kwargs, inputs, results  # or two copies of the inputs would be alive
    except Exception as error:
        if not expected:
            return [_not_compared(error, captured.examples)]
    calls = calls[: len(expected)]
    require_no_history(captured)

    ours: list[list[Any]] = []
    try:
        for outcome in _outcomes(core, calls, None):
            ours.append(outcome)
    except Exception as error:
        if len(ours) < needed:  # at small sizes, its assertions may refuse the data
            raise _disagreement(f"on the example it fails, unlike the model ({error})") from error
    tolerance = max(map(_tolerance_of, core.graph.nodes))
    for n, (found, wanted) in enumerate(zip(ours, expected, strict=False)):
        where = f"in call {n + 1} on the example" if n < needed else "at the smallest sizes"
        if len(found) != len(wanted):
            raise _disagreement(f"{where} it returns another number of results")
        errors = list(map(_error, found, wanted))
        if max(errors, default=0) > tolerance:
            limits = _rounding_errors(core, calls[: n + 1], found)
            pairs = zip(errors, limits, strict=True)
            if wrong := [x for x, limit in pairs if x > max(tolerance, _MARGIN * limit)]:
                amount = f" by {max(wrong):.2g} of its largest value" * (max(wrong) < math.inf)
                raise _disagreement(f"{where} a result differs{amount}")
    return []


def _disagreement(how: str) -> CompileError:
    return CompileError(
        f"The graph that torch.export captured is not the model: {how}.\n"
        "Export cannot follow NumPy, random numbers from outside PyTorch, the time, an iterator, "
        "an input's own __torch_function__ or a branch on torch.compiler.is_exporting(). Compute "
        "such a value outside the model and pass it in, and use plain tensors."
    )


def _not_compared(error: Exception, examples: Sequence[Any]) -> Remark:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    where = user_line_of(error)
    if any(word in cause.lower() for word in _DTYPE_WORDS):
        dtypes = dict.fromkeys(str(x.dtype) for x in examples if isinstance(x, torch.Tensor))
        raise CompileError(
            f"The model fails on the example in PyTorch{f', at {where}' if where else ''}. "
            f"{cause}\nThe example has {', '.join(dtypes)}. Give it the dtype that the model "
            "takes, as with .float() or .astype(np.float32)."
        ) from error
    return _remark(f"which fails on the example. {cause}", where)


def _remark(why: str, where: str | None) -> Remark:
    message = f"the graph was not compared with the model, {why}"
    return Remark("import", False, message, where or "<unknown>:0")


def _bytes_of(node: Node) -> int:
    """The number of bytes that the node allocates on the example."""
    is_new = node.op == "call_function" and not getattr(node.target, "is_view", False)
    if not is_new or memory_of(node) is None:
        return 0
    size: Any = node.meta["val"].untyped_storage().nbytes()
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _stirred(example: Any) -> Any:
    """Adds noise to a float example whose elements are all equal.

    An example is often all zeros or all ones, on which different formulas agree.
    """
    if not isinstance(example, torch.Tensor) or not example.is_floating_point():
        return example
    if example.numel() < 2 or not bool((example == example.flatten()[0]).all()):
        return example
    noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
    return example + noise.to(example.dtype)


def _arguments(program: ExportedProgram, leaves: list[Any]) -> Any:
    assert program.call_spec.in_spec is not None
    return as_instances(pytree.tree_unflatten(leaves, program.call_spec.in_spec))


def _snapshot(results: Sequence[Any]) -> list[Any]:
    """Clones the results, since one may be state that the next call changes."""
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in results]


def _as_left(inputs: Sequence[Any], examples: Sequence[Any]) -> list[torch.Tensor]:
    """The input tensors after a call. To save memory, an unchanged one is given as its example."""
    pairs = (x for x in zip(inputs, examples, strict=True) if isinstance(x[0], torch.Tensor))
    return [old if _error(new, old) == 0 else new.clone() for new, old in pairs]


def _outcomes(
    core: CoreGraph, calls: Sequence[Sequence[Any]], noise: torch.Generator | None
) -> Iterator[list[Any]]:
    """Runs the graph for each call, and yields its results followed by its inputs after it."""
    state = {node: as_plain_tensor(x.tensor) for node, x in core.stored.items()}
    state |= {node: state[node].clone() for node in core.writes if node in state}

    def call(leaves: Sequence[Any]) -> list[Any]:
        inputs = [as_plain_tensor(own_copy(leaf)) for leaf in leaves]
        operands = state | dict(zip(core.inputs, inputs, strict=True))
        values = _snapshot(run_graph(core.graph, operands, noise))
        for node, value in zip(core.writes, values, strict=False):
            operands[node].copy_(value)
        return values[len(core.writes) :] + _as_left(inputs, leaves)

    return map(call, calls)


def _rounding_errors(
    core: CoreGraph, calls: Sequence[Sequence[Any]], exact: Sequence[Any]
) -> list[float]:
    """How far rounding alone moves each result: infinitely, for a near tie in an `argmax`."""
    errors = [0.0] * len(exact)
    for seed in range(_ROUNDINGS_TRIED):
        with suppress(Exception):
            *_, rounded = _outcomes(core, calls, torch.Generator().manual_seed(seed))
            errors = list(map(max, errors, map(_error, rounded, exact)))
    return errors


def _tolerance_of(node: Node) -> float:
    return _TOLERANCES.get(getattr(node.meta.get("val"), "dtype", None), _TOLERANCE)  # pyright: ignore


def _error(ours: Any, theirs: Any) -> float:
    """The relative error: the largest difference divided by the largest magnitude in `theirs`."""
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        if isinstance(ours, float) and isinstance(theirs, float):
            return _error(torch.tensor(ours), torch.tensor(theirs))
        return 0 if type(ours) is type(theirs) and ours == theirs else math.inf
    with without_subclass_functions():
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return math.inf
        if torch.equal(ours, theirs):
            return 0
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if not theirs.is_floating_point() or not differs.any():
            return math.inf if differs.any() else 0
        largest = theirs.nan_to_num(0, 0, 0).abs().max()
        error = (ours.double() - theirs.double())[differs].abs().max() / largest
        return float(error.nan_to_num(math.inf, math.inf))
