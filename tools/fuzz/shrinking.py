"""Makes a failing case as small as it can be while it fails alike."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import torch
from cases import CALLS, Axis, Case, Options, Tensor, is_dynamic
from oracle import in_eager


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    tried = {case}
    while True:
        for candidate in map(_without_unused, _simpler(case)):
            if candidate not in tried:
                tried.add(candidate)
                if _runs(candidate) and fails(candidate):
                    case = candidate
                    break
        else:
            return case


def _simpler(case: Case) -> Iterator[Case]:
    """The boldest first."""
    for length, step in enumerate(case.steps[:-1], 1):
        yield replace(case, steps=case.steps[:length], results=(step.name,))
    yield replace(case, options=Options())
    for position in reversed(range(len(case.steps))):
        yield from _without_step(case, position)
    for result in case.results if len(case.results) > 1 else ():
        yield replace(case, results=(result,))
    for field in fields(Options):
        yield replace(case, options=replace(case.options, **{field.name: field.default}))
    for axis in dict.fromkeys(axis for tensor in case.tensors for axis in tensor.shape):
        fixed = (
            set(axis) if is_dynamic(axis) else {n for n in (1, 2, axis[0] // 2) if 0 < n < axis[0]}
        )
        for extent in sorted(fixed):
            yield _with_axis(case, axis, (extent,) * CALLS)
    for position, tensor in enumerate(case.tensors):
        if tensor.values in ("whole", "special"):
            plainer = replace(tensor, values="normal")
            yield replace(
                case, tensors=(*case.tensors[:position], plainer, *case.tensors[position + 1 :])
            )


def _without_step(case: Case, position: int) -> Iterator[Case]:
    """Its readers get a new input instead, or one of its operands."""
    step = case.steps[position]
    results = in_eager(replace(case, results=(step.name,)), range(CALLS))
    calls = [results[f"{step.name} of call {call}"] for call in range(CALLS)]
    shape = tuple(zip(*(tensor.shape for tensor in calls), strict=True))
    stand_in = Tensor(f"x{step.name[1:]}", calls[0].dtype, shape)
    for name in (stand_in.name, *step.operands):
        yield Case(
            (*case.tensors, stand_in),
            tuple(x.reading(name, instead_of=step.name) for x in case.steps if x is not step),
            tuple(dict.fromkeys(name if x == step.name else x for x in case.results)),
            case.options,
        )


def _with_axis(case: Case, old: Axis, new: Axis) -> Case:
    def changed(tensor: Tensor) -> Tensor:
        return replace(tensor, shape=tuple(new if axis == old else axis for axis in tensor.shape))

    return replace(case, tensors=tuple(map(changed, case.tensors)))


def _without_unused(case: Case) -> Case:
    used = {*case.results, *(name for step in case.steps for name in step.operands)}
    return replace(case, tensors=tuple(tensor for tensor in case.tensors if tensor.name in used))


def _runs(case: Case) -> bool:
    try:
        with torch.no_grad():
            in_eager(case, range(CALLS))
    except Exception:
        return False
    return True
