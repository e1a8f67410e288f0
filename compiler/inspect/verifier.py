"""Compiles the model again, and runs the program after each pass.

The two tensor levels run in the interpreter in reference/, and the loops as machine code.
"""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from ...dialects import graph
from ...dialects.kernel import TensorOp
from ...dialects.source import Source
from ...dialects.tensor import DType, TensorType, type_of
from ...errors import Error, InputError
from ...lowering.compilation import Compilation, InputSizes
from ...lowering.kernel.memory.buffer_assignment import is_data_dependent
from ...lowering.to_loops.lower import is_run
from ...lowering.to_loops.math.expansion import ExpandMath
from ...runtime.memory import address_of
from ...runtime.program import Program
from ..assembly import place_as_in
from ..frontend.comparison.expected import expected_of
from ..frontend.entry import Imported, exported, import_best
from ..pipeline import Step
from ..precision.attention import RoundAttention
from ..precision.passes import QuantiseToInt4, QuantiseToInt8, RoundToBf16
from ..precision.samples import example_of
from ..stages.listing import first_line_of, print_module
from ..stages.recording import Changes
from .blame import Snapshot, difference
from .probes import Rehearsal, inputs_of, sizes_of, with_probes
from .record import Record
from .reference.graph import Evaluator, Stopped
from .verification import Verification

# Relative to an output's largest value. The coarsest float type in the graph decides.
TOLERANCES = {DType.f64: 1e-9, DType.f32: 1e-4, DType.f16: 1e-2, DType.bf16: 5e-2}
# From these passes on, the numbers are not the model's.
LOSSY = {RoundToBf16.name: 5e-2, QuantiseToInt8.name: 1e-1, QuantiseToInt4.name: 5e-1}
LOSSY[RoundAttention.name] = LOSSY[RoundToBf16.name]
_Probe = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_CHANGED = (
    "The model has changed since it was compiled, or a pass gives other weights each time.\n"
    "Compile it again, and use that function."
)


@dataclass(frozen=True)
class _Run:
    function: graph.FuncOp
    computed: Mapping[SSAValue, np.ndarray]
    outputs: Sequence[np.ndarray] = ()
    stopped: Stopped | None = None


def verify(
    program: Program, threads: int, record: Record, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Verification:
    inputs = inputs_of(program.signature, args, kwargs)
    imported, compilation, steps = imported_again(program, record, "verify")
    expected = expected_of(imported, program.signature, args, kwargs)
    verifier = _Verifier(program, threads, record, inputs, compilation)
    return verifier.follow(imported.module, steps, expected)


def imported_again(
    program: Program, record: Record, method: str
) -> tuple[Imported, Compilation, Sequence[Step]]:
    """A variant as it was imported, with the context and the passes that compiled it."""
    if (origin := record.origin) is None:
        raise Error(f"{method} needs the model, and this function was compiled from a stage.")
    if (model := origin.model()) is None:
        raise Error(
            f"{method} needs the model, which has been freed: a compiled function does not keep a "
            "large one alive.\nKeep it in a variable."
        )
    examples = origin.arguments or ((), None)
    with exported(model, *examples, origin.dynamic_shapes) as exports:
        variants = import_best(exports).imported[record.variant :]
    if not variants or print_module(variants[0].module) != record.stages["import"].listing.text:
        raise Error(_CHANGED)
    compilation = Compilation(
        target=record.target,
        weights=variants[0].weights,
        example=example_of(program.signature, variants[0].captured.arguments),
        input_sizes=InputSizes(record.input_sizes),
        layers=origin.layers,
        earlier_widths=record.earlier_widths,
    )
    return variants[0], compilation, origin.steps


class _Verifier:
    def __init__(
        self,
        program: Program,
        threads: int,
        record: Record,
        inputs: Sequence[np.ndarray],
        compilation: Compilation,
    ) -> None:
        self.program, self.threads, self.inputs = program, threads, inputs
        self.offsets, self.sizes = record.offsets, sizes_of(program.signature, inputs)
        self.compilation = compilation

    def follow(
        self, module: ModuleOp, steps: Sequence[Step], expected: Sequence[np.ndarray]
    ) -> Verification:
        tolerance, errors, error = _tolerance_of(module), dict[str, float](), 0.0
        right = Snapshot({}, tolerance)
        for stage, run in self._runs(module, steps):
            if run is not None:
                tolerance = max(tolerance, LOSSY.get(stage, 0))
                differences = list(map(difference, run.outputs, expected))
                error = math.inf if run.stopped else max(differences, default=0)
                if error > tolerance:
                    op, why = _blame(run, [x > tolerance for x in differences], right)
                    place = first_line_of(op), str(Source.of(op))
                    return Verification(errors | {stage: error}, tolerance, stage, *place, why)
                right = Snapshot(run.computed, tolerance)
            errors[stage] = error
        why = "This CPU cannot run the later stages." if self.program.missing_features else ""
        return Verification(errors, tolerance, _why=why)

    def _runs(self, module: ModuleOp, steps: Sequence[Step]) -> Iterator[tuple[str, _Run | None]]:
        """Applies each pass, and yields its name and a run, or None if it changed nothing."""
        weights, changes = self.compilation.weights, Changes()
        changes.since_last_time(module)
        yield "import", self._evaluate(module)
        *on_tensors, to_loops, expand_math = steps
        for step in on_tensors:
            before = dict(weights)
            step.apply(self.compilation, module)
            has_new_weights = any(array is not before.get(key) for key, array in weights.items())
            is_new = changes.since_last_time(module) or has_new_weights
            yield step.name, self._evaluate(module) if is_new else None
        if self.program.missing_features:
            return

        plan = graph.FuncOp.of(module.clone())
        to_loops.apply(self.compilation, module)
        if not place_as_in(self.program, self.offsets, module, weights):
            raise Error(_CHANGED)
        state, plain = self.program.state, module.clone()
        ExpandMath(keep_libm=True).apply(self.compilation, plain)
        yield to_loops.name, self._execute(plain, plan, state)
        expand_math.apply(self.compilation, module)
        run = self._execute(module, plan, state)
        yield expand_math.name, run
        itself = self._call(Rehearsal(self.program, self.threads), plan, state)
        yield "asm", replace(itself, computed=run.computed)

    def _evaluate(self, module: ModuleOp) -> _Run:
        function = graph.FuncOp.of(module)
        evaluator = Evaluator(self.compilation.weights, self.sizes)
        try:
            return _Run(function, evaluator.computed, evaluator.run(function, self.inputs))
        except Stopped as stop:
            return _Run(function, evaluator.computed, stopped=stop)

    def _execute(self, loops: ModuleOp, plan: graph.FuncOp, state: np.ndarray) -> _Run:
        """Runs the loops as machine code, with a probe that copies each kernel's result."""
        kernels, computed = list(filter(is_run, graph.ops_in(plan.block))), {}

        @_Probe
        def probe(event: int, output: int | None, _: int) -> None:
            op, is_done = kernels[event // 2], event % 2
            if is_done and isinstance(op, TensorOp) and not is_data_dependent(op.result):
                if op.result not in computed and not op.result.type.dtype.is_quantised:
                    computed[op.result] = self._tensor_at(output or 0, op.result.type)

        probed = with_probes(self.program, loops, self.compilation.target)
        function = Rehearsal(probed, self.threads, ctypes.cast(probe, ctypes.c_void_p).value)
        return replace(self._call(function, plan, state), computed=computed)

    def _call(self, function: Rehearsal, plan: graph.FuncOp, state: np.ndarray) -> _Run:
        inputs = function.start_over(self.inputs, state)
        try:
            results = function.results(inputs)
        except InputError as error:
            return _Run(plan, {}, stopped=Stopped(plan, f"the call fails: {error}"))
        written: dict[SSAValue, np.ndarray] = dict(zip(plan.block.args, inputs, strict=True))
        for op in plan.states:
            address = address_of(function.state) + self.offsets[op.key.data]
            written[op.result] = self._tensor_at(address, op.result.type)
        return _Run(plan, {}, [*(written[write.target] for write in plan.writes), *results])

    def _tensor_at(self, address: int, type: TensorType) -> np.ndarray:
        array = np.empty([extent.evaluate(self.sizes) for extent in type.shape], type.dtype.numpy)
        ctypes.memmove(address_of(array), address, array.nbytes)
        return array


def _tolerance_of(module: ModuleOp) -> float:
    function = graph.FuncOp.of(module)
    results = (result for op in graph.ops_in(function.block) for result in op.results)
    tensors = *function.block.args, *results
    return max((TOLERANCES.get(type_of(tensor).dtype, 0) for tensor in tensors), default=0)


def _blame(run: _Run, is_wrong: Sequence[bool], right: Snapshot) -> tuple[Operation, str]:
    if run.stopped is not None:
        read = [operand for op in run.stopped.op.walk() for operand in op.operands]
        earlier = right.culprit(read, run.computed)
        return (earlier, "") if earlier else (run.stopped.op, f"There, {run.stopped.why}.")
    values = [*(write.value for write in run.function.writes), *run.function.terminator.values]
    wrong = list(compress(values, is_wrong))
    if culprit := right.culprit(wrong, run.computed):
        return culprit, ""
    last = wrong[0].owner if isinstance(wrong[0], OpResult) else run.function.terminator
    return last, "No op differs from an earlier stage, so this is just the last one."
