"""A compiled model as a Python callable. One call from Python is one native call."""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any, Self

import numpy as np

from ..abi import (
    FAULT_WORDS,
    FIXED_WORDS,
    MAIN,
    MEASURE,
    OVERFLOW,
    PARALLEL,
    STATE,
    THREADS,
    WEIGHTS,
)
from ..bfloat16 import BFLOAT16
from ..errors import ArtifactError, InputError
from . import jit
from .artifact import pickling, serialisation
from .call.arrays import PlainTensors, as_array, describe, like_inputs
from .call.faults import Fault
from .call.seeds import Seeds
from .call.signature import Size
from .call.trees import Leaf
from .call.workspace import SMALL_ARENA_BYTES, ArenaTrimmer, Workspace
from .call.writes import are_apart, require_writable, write_back
from .forks import new_state_lock
from .memory import address_of, copy_of, first_byte, require_room
from .program import ANOTHER_VARIANT, Program
from .threads import pool
from .threads.quotas import usable_cores

# Calls through ctypes release the GIL.
_NativeEntry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_MOST_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True)
class _Layout:
    """The dynamic sizes, arena size and output shapes that follow from the inputs' shapes."""

    sizes: list[int]
    arena_bytes: int
    outputs: list[tuple[tuple[int, ...], np.dtype]]
    variant: int = 0
    """The variant that takes these shapes. The other fields are set only for variant 0."""


class _OutOfMemory(InputError, MemoryError):
    pass


def _require_possible(
    arena_bytes: int, outputs: Sequence[tuple[tuple[int, ...], np.dtype]]
) -> None:
    if arena_bytes >= OVERFLOW:
        raise MemoryError("its sizes overflow 64 bits")
    require_room(arena_bytes + sum(prod(shape) * dtype.itemsize for shape, dtype in outputs))


def _one_at_a_time(enter: Callable[[Any], int], turn: "threading.RLock") -> Callable[[Any], int]:
    def locked(call: Any) -> int:
        with turn:
            return enter(call)

    return locked


def _unpickle(program: tuple[Any, ...], threads: int | None, mapped_file: str | None) -> "Function":
    """Rebuild a pickled `Function`. Existing pickles refer to this function by its name."""
    version, header, sections = program
    unpickled = pickling.unpickled(version, header, sections, mapped_file)
    return Function(unpickled, threads, mapped_file=mapped_file)


def _shallow_copy(function: Any) -> Any:
    other = object.__new__(type(function))
    vars(other).update(vars(function))
    return other


class Function:
    """A compiled model, called like the original. Threads may share it, in turn if it has state."""

    def __init__(
        self,
        program: Program,
        threads: int | None,
        imports: Mapping[str, int] | None = None,
        mapped_file: str | None = None,
    ) -> None:
        self._program, self._build, self._mapped_file = program, program.build, mapped_file
        self._signature = program.signature
        self._threads_asked, self._threads = threads, threads or usable_cores()
        self._layouts: dict[tuple[tuple[int, ...], ...], _Layout] = {}
        self._numbered_inputs = list(enumerate(program.signature.inputs))
        self._usual_count = program.signature.count_if_flat
        self._returns_one_array = (
            type(program.signature.result) is Leaf
            and program.signature.outputs[0].dtype != BFLOAT16
        )
        self._written = [n for n, input in enumerate(program.signature.inputs) if input.written]
        inputs = program.signature.inputs
        only_reads = inputs and not any(input.written or input.addressed for input in inputs)
        self._tensors = PlainTensors(inputs) if only_reads else None
        self._data_dependent = [
            n for n, output in enumerate(program.signature.outputs) if output.is_data_dependent
        ]
        self._key_offset = program.key_offset
        self._can_run = not program.missing_features
        self._calls_python = bool(imports)  # which checks that it is on its thread's own stack
        if self._can_run:
            shared = pool.entries(self._build.pool, self._build.pool_version)
            imports = {PARALLEL: shared[PARALLEL], **(imports or {})}
            entries = [MEASURE, MAIN]
            self._library = jit.link(self._build.code, entries, imports)
            self._measure: Callable[[Any], int] = _NativeEntry(self._library[MEASURE])
            self._enter_now: Callable[[Any], int] = _NativeEntry(shared["stepwell_enter"])
        self._variants = [self._variant(n + 1) for n in range(len(program.variants))]
        self._take_own_state()

    def _variant(self, n: int) -> Self:
        return type(self)(self._program.variant(n), self._threads_asked)

    def _take_own_state(self) -> None:
        self._variants = list(map(_shallow_copy, self._variants))
        shared = copy_of(self._program.state), new_state_lock(), Seeds()
        for function in (self, *self._variants):
            function._use_state(*shared)

    def _use_state(self, state: np.ndarray, turn: "threading.RLock", seeds: Seeds) -> None:
        self._state, self._turn, self._seeds = state, turn, seeds
        self._idle: list[Workspace] = []
        self._trimmer = ArenaTrimmer()
        if self._can_run:
            enter = self._enter_now
            self._enter = _one_at_a_time(enter, self._turn) if len(self._state) else enter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model.

        A small model runs in the time of a few Python calls, so the usual case makes none.
        """
        signature, words, shapes = self._signature, [], ()
        is_usual = len(args) == self._usual_count and not kwargs
        leaves = args if is_usual else signature.leaves(args, kwargs)
        inputs, is_plain, pending = [*leaves], True, self._numbered_inputs
        if self._tensors and type(inputs[0]) is not np.ndarray:
            if located := self._tensors.locate(inputs):
                (words, shapes), is_usual, pending = located, False, ()
        try:
            for n, input in pending:
                array = inputs[n]
                if type(array) is np.ndarray and array.dtype is input.dtype and array.flags.carray:
                    words.append(addressof(first_byte(array)) if array.size else 0)
                else:
                    array, is_usual, is_plain = as_array(array, input), False, False
                    inputs[n] = array
                    words.append(address_of(array))
                shapes += (array.shape,)
            layout = self._layouts.get(shapes) or self._lay_out(tuple(map(tuple, shapes)))
            if layout.variant:
                return self._variants[layout.variant - 1](*args, **kwargs)
            if self._written and not (is_plain and are_apart(inputs, words)):
                require_writable(self._written, leaves, signature.inputs)
            outputs = []
            for shape, dtype in layout.outputs:
                outputs.append(array := np.empty(shape, dtype))
                words.append(addressof(first_byte(array)) if array.size else 0)

            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = self._new_workspace(layout)
            if len(workspace.arena) < (needed := layout.arena_bytes):
                workspace.make_room(needed)
            workspace.frame[FIXED_WORDS:] = words + layout.sizes
            enter = self._enter if self._key_offset is None else self._with_key(self._seeds.draw())
            while status := enter(workspace.address):
                self._recover(self._build.faults[status - 1], workspace, layout)
                needed = len(workspace.arena)
            if self._data_dependent:
                self._take_data_dependent_outputs(workspace, outputs)
            if self._trimmer.recent_peak or len(workspace.arena) > SMALL_ARENA_BYTES:
                self._trim(workspace, needed)
        except MemoryError as error:
            raise self._out_of_memory(error, leaves) from None
        self._idle.append(workspace)
        for n in () if is_plain else self._written:
            write_back(inputs[n], leaves[n], signature.inputs[n])
        if is_usual and self._returns_one_array:
            return outputs[0]
        return signature.result.build(iter(like_inputs(outputs, leaves)))

    def check_shapes(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        """Raise what a call would, if the function does not take inputs of these shapes."""
        if shapes not in self._layouts:
            self._lay_out(shapes)

    def reset(self) -> None:
        """Put the buffers that the model writes back to what they were before the first call."""
        with self._turn:
            self._state[:] = self._program.state

    def fresh(self) -> Self:
        """A new function that shares the code and weights, with its own state at initial values."""
        (other := _shallow_copy(self))._take_own_state()
        return other

    def seed(self, number: int) -> None:
        """Make the random numbers of the calls from now on follow from `number` alone."""
        self._seeds.seed(number)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `stepwell.load`. State is saved as it was before the first call."""
        serialisation.save(self._program, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the program and its current state. The copy behaves like a loaded function."""
        parts = pickling.pickled(self._program), self._threads_asked, self._mapped_file
        return _unpickle, parts, self._present_state()

    def __setstate__(self, present: np.ndarray) -> None:
        self._state[:] = present

    def __repr__(self) -> str:
        inputs = ", ".join(map(describe, self._program.widest_signature.inputs))
        return f"<Stepwell function ({inputs}) for {self._build.target}, {self._threads} thread(s)>"

    def _present_state(self) -> np.ndarray:
        with self._turn:
            return self._state.copy()

    def _with_key(self, key: int) -> Callable[[Any], int]:
        """An entry that sets the random key first, so a retry for lack of memory keeps that key."""

        def enter(call: Any) -> int:
            with self._turn:
                self._state[self._key_offset :][:8].view(np.uint64)[0] = key
                return self._enter(call)

        return enter

    def _trim(self, workspace: Workspace, needed: int) -> None:
        self._trimmer.trim(workspace, needed, self._idle)

    def _new_workspace(self, layout: _Layout) -> Workspace:
        program, outputs = self._program, self._signature.outputs
        words = FIXED_WORDS + len(self._signature.inputs) + len(outputs) + len(layout.sizes)
        found = len(self._build.data_sizes) + sum(1 + outputs[n].rank for n in self._data_dependent)
        main = self._library[MAIN]
        workspace = Workspace(main, words, FAULT_WORDS + found, has_stack=not self._calls_python)
        workspace.frame[THREADS] = self._threads
        workspace.frame[WEIGHTS] = address_of(program.weights)
        workspace.frame[STATE] = address_of(self._state)
        return workspace

    def _recover(self, fault: Fault, workspace: Workspace, layout: _Layout) -> None:
        """Raise the error for `fault`, or grow the arena for a retry if the call lacked memory.

        A call that has failed has written nothing, so it can start again.
        """
        if fault.cause != "arena":
            raise fault.error(workspace.report[:FAULT_WORDS], self._sizes_of(workspace, layout))
        needed = workspace.report[0]
        _require_possible(needed, [])
        try:
            require_room(ample := max(needed, 2 * len(workspace.arena)))
            workspace.make_room(ample)
        except MemoryError:
            workspace.make_room(needed)

    def _out_of_memory(self, cause: MemoryError, leaves: Sequence[Any]) -> InputError:
        inputs = zip(self._signature.inputs, leaves, strict=True)
        came = ", ".join(f"{x.name} {list(getattr(value, 'shape', ()))}" for x, value in inputs)
        values = ", check the values that sizes are computed from" * bool(self._build.data_sizes)
        return _OutOfMemory(
            f"There is not enough memory for a call on {came or 'no inputs'}: {cause}.\n"
            f"Pass smaller inputs{values}, or give the process more memory."
        )

    def _sizes_of(self, workspace: Workspace, layout: _Layout) -> dict[str, int]:
        names = [*(size.name for size in self._signature.sizes), *self._build.data_sizes]
        return dict(zip(names, [*layout.sizes, *workspace.report[FAULT_WORDS:]], strict=False))

    def _take_data_dependent_outputs(self, workspace: Workspace, outputs: list[np.ndarray]) -> None:
        words = iter(workspace.report[FAULT_WORDS + len(self._build.data_sizes) :])
        for n in self._data_dependent:
            output = self._signature.outputs[n]
            offset, *shape = islice(words, 1 + output.rank)
            outputs[n] = np.ndarray(shape, output.dtype, workspace.arena, offset).copy()

    def _lay_out(self, shapes: tuple[tuple[int, ...], ...]) -> _Layout:
        if not self._can_run:
            raise ArtifactError(self._program.why_it_cannot_run)
        pool.undo_openmp_binding()  # only a call with new shapes can be the first to need a worker
        layout = self._choose(shapes) if self._variants else self._measured(shapes)
        if len(self._layouts) >= _MOST_REMEMBERED_SHAPES:
            self._layouts.clear()
        self._layouts[shapes] = layout
        return layout

    def _choose(self, shapes: tuple[tuple[int, ...], ...]) -> _Layout:
        """The layout from the first variant that takes `shapes`.

        If none does, the error is that of the variant whose path the model takes at these sizes.
        """
        sizes, refusals = self._program.widest_signature.solve(shapes), list[InputError]()
        for n, function in enumerate([self, *self._variants]):
            if all(map(Size.admits, function._signature.sizes, sizes.values())):
                try:
                    layout = function._measured(shapes)
                except InputError as refusal:
                    refusals.append(refusal)
                else:
                    return _Layout([], 0, [], n) if n else layout
        came = ", ".join(f"{size.name} = {value}" for size, value in sizes.items())
        limits = "".join(f" {size.limit}" for size in sizes if size.limit)
        raise next(
            (x for x in refusals if not str(x).startswith(ANOTHER_VARIANT)), None
        ) or InputError(f"No variant takes {came}.{limits}\nCompile for these sizes separately.")

    def _measured(self, shapes: tuple[tuple[int, ...], ...]) -> _Layout:
        sizes, outputs = self._signature.solve(shapes), self._signature.outputs
        results = np.empty(
            1 + len(self._build.requirements) + sum(o.rank for o in outputs), np.int64
        )
        self._measure((ctypes.c_int64 * (1 + len(sizes)))(address_of(results), *sizes.values()))

        numbers = iter(results.tolist())
        if (arena_bytes := next(numbers)) >= OVERFLOW:
            raise MemoryError("its sizes overflow 64 bits")
        for requirement in self._build.requirements:
            if next(numbers) < 0:
                came = ", ".join(f"{size.name} = {value}" for size, value in sizes.items())
                advice = f", but got {came}.\nCompile for these sizes separately." if came else "."
                raise InputError(requirement + advice)
        shaped = [
            ((0,) if o.is_data_dependent else tuple(islice(numbers, o.rank)), o.dtype)
            for o in outputs
        ]
        _require_possible(arena_bytes, shaped)
        return _Layout(list(sizes.values()), arena_bytes, shaped)
