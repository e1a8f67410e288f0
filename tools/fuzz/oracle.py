"""What eager PyTorch gives for a case, and how far rounding could move that.

Eager runs again with a few roundings' worth of noise after each step that rounds. A result may be
off by a small multiple of what the noise does to it. One that no noise reaches must be exact.
"""

from collections.abc import Sequence

import torch
from cases import Case, Kind

# In units of the last place of the step's largest number. Halves are computed in float32.
NOISE, NOISE_OF_HALVES = 8, 1
MARGIN, NOISY_RUNS = 4, 8

Results = dict[str, torch.Tensor]
"""The results of some calls, and their inputs afterwards."""


def named(
    case: Case, call: int, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> Results:
    names = [*case.results, *(f"the input {tensor.name}" for tensor in case.inputs)]
    tensors = zip(names, [*results, *inputs], strict=True)
    return {f"{name} of call {call}": tensor.clone() for name, tensor in tensors}


def in_eager(case: Case, calls: Sequence[int], noise: torch.Generator | None = None) -> Results:
    stored, found = case.stored(), Results()
    for call in calls:
        inputs = case.arguments(call)
        values = stored | {x.name: data for x, data in zip(case.inputs, inputs, strict=True)}
        for step in case.steps:
            operands = [values[name] for name in step.operands]
            # oneDNN's GELU of infinity is NaN. PyTorch's own, which also takes views, is infinity.
            with torch.backends.mkldnn.flags(not case.has_special_values, allow_tf32=None):
                result = values[step.name] = step.run(values)
            is_new = not any(result is x for x in operands) or "_(" in step.code
            if noise and step.kind is Kind.ROUNDS and result.is_floating_point() and is_new:
                signs = torch.randint(2, result.shape, generator=noise, dtype=torch.float64) * 2 - 1
                result += (signs * _rounding_of(result, operands)).to(result.dtype)
        found |= named(case, call, [values[name] for name in case.results], inputs)
    return found


def _rounding_of(result: torch.Tensor, operands: Sequence[torch.Tensor]) -> float:
    """A sum of n terms may cancel, and is then off by the rounding of sqrt(n) of them."""
    terms = (_largest(x) * max(x.numel() / max(result.numel(), 1), 1) ** 0.5 for x in operands)
    unit = torch.finfo(result.dtype).eps * (NOISE if result.itemsize > 2 else NOISE_OF_HALVES)
    return unit * max(_largest(result), *terms, 0.1)


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return torch.inf
    differs = (a != b) & ~(a.isnan() & b.isnan())
    if not differs.any():
        return 0
    if not a.is_floating_point():
        return torch.inf
    return float((a.double() - b.double())[differs].abs().nan_to_num(torch.inf, torch.inf).max())


def disagreement(case: Case, calls: Sequence[int], actual: Results) -> str | None:
    expected, noise = in_eager(case, calls), torch.Generator().manual_seed(0)
    errors = {name: distance(actual[name], tensor) for name, tensor in expected.items()}
    allowed = dict.fromkeys(errors, 0.0)
    for _ in range(NOISY_RUNS):
        if all(errors[name] <= allowed[name] for name in errors):
            return None
        for name, tensor in in_eager(case, calls, noise).items():
            if tensor.is_floating_point() and tensor.shape == expected[name].shape:
                moved = _largest(tensor.double() - expected[name].double())
                allowed[name] = max(allowed[name], MARGIN * moved)
    for name, error in errors.items():
        if error > allowed[name]:
            ours, theirs = (f"{x.dtype}{list(x.shape)}" for x in (actual[name], expected[name]))
            if ours != theirs:
                return f"{name} is {ours}, and in eager {theirs}"
            return f"{name} is off by {error:.3g}, where rounding explains {allowed[name]:.3g}"
    return None
