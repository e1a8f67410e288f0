"""Runs one `aten` op in PyTorch: for the reference evaluator, and to check a user's types."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from xdsl.ir import SSAValue

from ....dialects.aten import OPERATORS, BatchNormOp, PointwiseOp
from ....dialects.aten.call import AtenOp, map_leaves
from ....dialects.graph import FuncOp, RequireOp, ops_in
from ....dialects.index import Expr, Var
from ....dialects.tensor import type_of
from ....lowering.kernel.memory.planning import typical_sizes
from ....lowering.to_kernel.operators import LOWERINGS
from ....runtime.call.arrays import from_torch, to_torch
from ...stages.wellformed import Malformed
from .. import decompositions as decompositions  # which defines the operators in torch.ops.stepwell
from ..torch_compat import schema_of


def run_operator(
    op: AtenOp, tensor: Callable[[SSAValue], np.ndarray], sizes: Mapping[Var, int]
) -> list[np.ndarray]:
    results = _results(op, lambda value: _as_tensor(tensor(value)), sizes)
    return [from_torch(result.contiguous()) for result in results]


def erf(array: np.ndarray) -> np.ndarray:
    """NumPy has none, and a call for each element would be most of a transformer's evaluation."""
    return torch.from_numpy(np.array(array)).erf_().numpy()


def erfinv(array: np.ndarray) -> np.ndarray:
    return torch.from_numpy(np.array(array)).erfinv_().numpy()


def check_shapes(function: FuncOp) -> None:
    """Lowerings believe the types of their results, which only export has derived itself."""
    sizes = typical_sizes(function)

    def without_data(value: SSAValue) -> torch.Tensor:
        return torch.empty(_shape(value, sizes), dtype=_dtype(value), device="meta")

    for op in ops_in(function.block):
        if isinstance(op, RequireOp) and op.is_known_ahead and op.slack.data[0].evaluate(sizes) < 0:
            return  # the types need not hold at these sizes
        if isinstance(op, AtenOp) and op.operands:
            if not any(type_of(x).elements.is_data_dependent for x in (*op.operands, *op.results)):
                try:
                    _results(op, without_data, sizes)
                except Malformed:
                    raise
                except Exception:  # it needs data, or other sizes
                    continue


def _results(
    op: AtenOp, tensor: Callable[[SSAValue], torch.Tensor], sizes: Mapping[Var, int]
) -> list[torch.Tensor]:
    def argument(x: Any) -> Any:
        if isinstance(x, Expr):
            return int(x.evaluate(sizes))
        return tensor(x) if isinstance(x, SSAValue) else x

    name, shapes = op.name.removeprefix("aten."), [_shape(x, sizes) for x in op.results]
    given = {key: map_leaves(value, argument) for key, value in op.arguments.items()}
    is_users = LOWERINGS[op.name].is_users
    if not is_users and given.pop("channels_last", False):
        given["input"] = given["input"].movedim(1, -1).contiguous().movedim(-1, 1)
    if is_users:
        results = attrgetter(name)(torch.ops)(**given)
    elif name.startswith("empty"):  # the compiled code has zeros there
        results = torch.zeros(shapes[0])
    elif name in _OURS:
        results = _OURS[name](**given)
    else:
        usual = {
            key for key, p in op.parameters().items() if repr(op.arguments[key]) == repr(p.default)
        }
        results = _call(name, given, usual, _dtype(op.result), len(shapes))
    if isinstance(op, PointwiseOp):  # its type may ask for more broadcasting than its operands do
        results = results.expand(shapes[0])
    tensors = [results] if isinstance(results, torch.Tensor) else results
    if isinstance(op, BatchNormOp):  # the others are empty on a CPU, but not on the meta device
        tensors = [tensors[0], *(x[:0] for x in tensors[1:])]
    if (found := [list(x.shape) for x in tensors]) != shapes:
        ours, theirs = (", ".join(map(str, x)) for x in (shapes, found))
        raise Malformed(op, f"its type has the shape {ours}, but PyTorch gives {theirs}")
    return [x.to(_dtype(result)) for x, result in zip(tensors, op.results, strict=True)]


def _shape(value: SSAValue, sizes: Mapping[Var, int]) -> list[int]:
    return [int(extent.evaluate(sizes)) for extent in type_of(value).shape]


def _dtype(value: SSAValue) -> torch.dtype:
    return getattr(torch, type_of(value).dtype.value)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, since at this level every tensor is dense and starts its own memory."""
    return to_torch(np.array(array, order="C"))


def _call(
    name: str, given: dict[str, Any], usual: set[str], dtype: torch.dtype, results: int
) -> Any:
    """The IR leaves out the overload, so this takes the one that needs the fewest conversions."""
    base, _, chosen = name.partition(".")
    packet = getattr(torch.ops.stepwell, base, None) or getattr(torch.ops.aten, base)
    calls: list[tuple[int, Any, dict[str, Any]]] = []
    for overload in (getattr(packet, x) for x in ([chosen] if chosen else packet.overloads())):
        schema = schema_of(overload)
        returned = [str(result.type) for result in schema.returns]
        if schema.is_mutable or returned not in (["Tensor"] * results, ["List[Tensor]"]):
            continue
        if bound := _bind(schema.arguments, given, usual, dtype):
            calls.append((bound[0], overload, bound[1]))
    if not calls:
        raise TypeError(f"PyTorch has no aten.{name} for these arguments")
    _, overload, keywords = min(calls, key=lambda call: call[0])
    return overload(**keywords)


def _bind(
    parameters: Sequence[Any], given: dict[str, Any], usual: set[str], dtype: torch.dtype
) -> tuple[int, dict[str, Any]] | None:
    left, keywords, conversions = dict(given), {}, 0
    if scales := [p.name for p in parameters if p.name.startswith("scales")]:
        left |= zip(scales, left.pop("scale_factors", None) or (), strict=False)
    for parameter in parameters:
        key, type = "input" if parameter.name == "self" else parameter.name, str(parameter.type)
        value = left.pop(key, {"dtype": dtype, "half_to_float": False}.get(key))
        if value is None and not type.startswith("Optional"):
            if not parameter.has_default_value():
                return None
            continue
        is_tensor, is_list = isinstance(value, torch.Tensor), isinstance(value, tuple)
        if value is not None and is_list != ("List" in type):
            if is_list or is_tensor:
                return None
            value, conversions = (value,), conversions + 1
        elif isinstance(value, int | float) and "Tensor" in type:
            exact = torch.float64 if isinstance(value, float) else None
            value, conversions = torch.tensor(value, dtype=exact), conversions + 1
        elif isinstance(value, torch.Tensor) and "Tensor" not in type:
            if value.ndim:
                return None
            value, conversions = value.item(), conversions + 2
        keywords[parameter.name] = value
    return (conversions, keywords) if left.keys() <= usual else None


def _gemm_permute(
    input: torch.Tensor,
    other: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
    activation: Sequence[Any],
    size: Sequence[int],
    dims: Sequence[int],
) -> torch.Tensor:
    wide = torch.float32 if input.dtype in (torch.float16, torch.bfloat16) else input.dtype
    sums = input.to(wide) @ (other.mT if transposed else other).to(wide)
    result = (sums if bias is None else sums + bias).to(input.dtype)
    if activation:
        name, *rest = activation
        parameters = OPERATORS[f"aten.{name}"].parameters()
        given = dict(zip(parameters, [result, *rest], strict=True))
        result = _call(name, given, set(), input.dtype, 1)
    return result.reshape(size).permute(*dims)


def _on_parts(transform: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """In the IR, a complex tensor is two real ones."""

    def run(input: Any, **arguments: Any) -> Any:
        whole = torch.complex(*input) if isinstance(input, tuple) else input
        result = transform(whole, **arguments)
        return (result.real, result.imag) if result.is_complex() else result

    return run


_OURS: dict[str, Callable[..., Any]] = {
    "gemm_permute": _gemm_permute,
    **{f"_fft_{x}": _on_parts(getattr(torch.ops.aten, f"_fft_{x}")) for x in ("c2c", "r2c", "c2r")},
}


def sorted_positions(keys: np.ndarray, mode: str, first: int | None) -> np.ndarray:
    """`kernel.sort` is defined by how PyTorch breaks ties. Positions that do not count are 0."""
    rows, positions = _as_tensor(keys), np.zeros(keys.shape, np.int64)
    if first is None:  # only a tensor of rank 1 goes to PyTorch's radix sort
        batches = rows.reshape(-1, rows.shape[-1]) if mode == "stable_if_long" else [rows[None]]
        orders = [batch.sort(stable=mode == "stable").indices for batch in batches]
        positions[...] = torch.stack(orders).reshape(keys.shape).numpy()
    elif mode == "stable_nth":
        positions[..., first - 1] = rows.sort(stable=True).indices[..., first - 1].numpy()
    elif mode == "nth":
        positions[..., first - 1] = rows.kthvalue(first).indices.numpy()
    else:
        least = rows.topk(first, largest=False, sorted=mode != "unordered")
        positions[..., :first] = least.indices.numpy()
    return positions
