"""Runs a program without touching the caller's tensors or the state of the compiled function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.index import Var
from ...lowering.target.cpu import Target
from ...lowering.to_llvm import translation as to_llvm
from ...runtime.call.arrays import as_array, as_numpy
from ...runtime.call.signature import Signature
from ...runtime.call.workspace import Workspace
from ...runtime.function import Function
from ...runtime.program import Program
from ..assembly import compiled_modules


def inputs_of(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[np.ndarray]:
    return list(map(as_array, signature.leaves(args, kwargs), signature.inputs))


def sizes_of(signature: Signature, inputs: Sequence[np.ndarray]) -> dict[Var, int]:
    sizes = signature.solve([array.shape for array in inputs])
    return {Var(size.name, is_size=True): value for size, value in sizes.items()}


def with_probes(program: Program, loops: ModuleOp, target: Target) -> Program:
    """The program, rebuilt with a probe around each kernel. The usual build pays for none."""
    code = [x.object_file for x in compiled_modules(loops, target, probed=True)]
    build = replace(program.build, code=code)
    return replace(program, builds=[build])


class Rehearsal(Function):
    """A function for repeatable runs: each starts from the same state and the same inputs.

    The inputs that the model writes are copied.
    """

    def __init__(self, program: Program, threads: int, probe: int | None = None) -> None:
        flat = program.signature.flattened()
        imports = None if probe is None else {to_llvm.PROBE: probe}
        super().__init__(
            replace(program, signature=flat, variants=(), key_offset=None), threads, imports
        )

    @property
    def state(self) -> np.ndarray:
        return self._state

    def start_over(self, inputs: Sequence[np.ndarray], state: np.ndarray) -> list[np.ndarray]:
        """Resets the state, and returns the next run's inputs, with the written ones copied."""
        self._state[:] = state
        return [x.copy() if n in self._written else x for n, x in enumerate(inputs)]

    def results(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(as_numpy, self(*inputs)))

    def free_arenas(self) -> None:
        self._idle.clear()

    def _trim(self, workspace: Workspace, needed: int) -> None:
        """Keeps the arena until `free_arenas`, so that no run is timed while it grows again."""
