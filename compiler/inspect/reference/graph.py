"""Runs a `graph.func`, one op after another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ....dialects import graph, kernel
from ....dialects.aten.call import AtenOp
from ....dialects.index import Var
from ...frontend.comparison.in_pytorch import run_operator
from .bodies import Scope, Watcher
from .kernels import evaluate_kernel, holds


class Stopped(Exception):
    def __init__(self, op: Operation, why: str) -> None:
        super().__init__(why)
        self.op, self.why = op, why


class Evaluator:
    """Runs a graph. It follows the memory plan, so a tensor is lost once it is overwritten."""

    def __init__(self, weights: Mapping[str, np.ndarray], sizes: Mapping[Var, int]) -> None:
        self.computed: dict[SSAValue, np.ndarray] = {}
        """Each computed tensor, in execution order. In a loop, its first iteration's value."""
        self._weights, self._sizes = weights, dict(sizes)
        self._tensors: dict[SSAValue, np.ndarray] = {}
        self._scope = Scope(self._read, self._sizes, {})
        self._allocations: list[tuple[str, range, np.ndarray]] = []
        self._lost: dict[int, np.ndarray] = {}

    def run(self, function: graph.FuncOp, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run `function`. Returns the values written to inputs and states, and then its results."""
        states = [self._weights[state.key.data] for state in function.states]
        for space, arrays in (("input", inputs), ("state", states)):
            self._allocations += [(space, range(n, n + 1), array) for n, array in enumerate(arrays)]
        with np.errstate(all="ignore"):
            results = self._block(function.block, inputs)
        return [*(self._tensors[write.value] for write in function.writes), *results]

    def estimate(
        self,
        function: graph.FuncOp,
        inputs: Sequence[np.ndarray],
        wanted: Sequence[SSAValue],
        watcher: Watcher | None = None,
    ) -> list[np.ndarray]:
        """Compute `wanted` cheaply: products stay in float32."""
        self._scope = replace(self._scope, is_exact=False, watcher=watcher)
        self._tensors.update(zip(function.block.args, inputs, strict=True))
        return self.compute(list(function.block.ops), wanted)

    def compute(self, ops: Sequence[Operation], wanted: Sequence[SSAValue]) -> list[np.ndarray]:
        """Run `ops` in order, and keep only the `wanted` tensors."""
        reads = {op: {x for inner in op.walk() for x in inner.operands} for op in ops}
        last = {value: op for op, values in reads.items() for value in values}
        with np.errstate(all="ignore"):
            for op, values in reads.items():
                self._step(op)
                self.computed.clear()
                for value in {x for x in values if last[x] is op}.difference(wanted):
                    self._tensors.pop(value, None)
        return [self._tensors[value] for value in wanted]

    def _block(self, block: Block, arguments: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
        self._tensors.update(zip(block.args, arguments, strict=True))
        results: Sequence[np.ndarray] = ()
        for op in block.ops:
            results = self._step(op)
        return list(results)

    def _step(self, op: Operation) -> Sequence[np.ndarray]:
        try:
            results = self._evaluate(op)
        except Stopped:
            raise
        except Exception as error:  # from NumPy or PyTorch, given what a faulty pass made
            raise Stopped(op, str(error).partition("\n")[0] or repr(error)) from error
        for value, array in zip(op.results, results, strict=False):
            self._tensors[value] = array
            self.computed.setdefault(value, array)
        return results

    def _evaluate(self, op: Operation) -> Sequence[np.ndarray]:
        match op:
            case graph.StoredOp():
                return [self._weights[op.key.data]]
            case AtenOp():
                return run_operator(op, self._read, self._sizes)
            case kernel.TensorOp():
                result = evaluate_kernel(op, self._scope)
                self._move_in(op, result)
                return [result]
            case kernel.CheckOp() if not holds(op, self._scope):
                raise Stopped(op, f"it refuses these inputs: {op.message.data}")
            case graph.RequireOp() if self._scope.number(op.slack.data[0]) < 0:
                raise Stopped(op, f"it refuses these inputs: {op.message.data}")
            case graph.SizeOp():
                value = max(self._read(op.value).item(), 0)
                most = value if op.most is None else self._scope.number(op.most)
                self._sizes[Var(op.size_name.data, is_size=True)] = min(value, most)
                return []
            case graph.IfOp():
                return self._block((op.if_true if self._read(op.condition) else op.if_false).block)
            case graph.RepeatOp():
                return self._repeat(op)
            case graph.WriteOp():
                return [self._read(op.value)]
            case _:
                return list(map(self._read, op.operands))

    def _repeat(self, op: graph.RepeatOp) -> list[np.ndarray]:
        carried = list(map(self._read, op.initial))
        rounds = math.inf if op.bound is None else self._scope.number(op.bound.data[0])
        for round in count():
            if round >= rounds or (op.bound is None and not carried[0]):
                break
            self._sizes[Var(op.size_name.data, is_size=True)] = round
            carried = self._block(op.body.block, carried)
        return carried

    def _read(self, value: SSAValue) -> np.ndarray:
        if id(array := self._tensors[value]) in self._lost:
            raise LookupError("it reads a tensor whose memory has been given to another")
        return array

    def _move_in(self, op: kernel.TensorOp, array: np.ndarray) -> None:
        if op.allocation is None or not array.size:
            return
        space, start = op.allocation.data.space, self._scope.number(op.allocation.data.position)
        length = self._scope.number(op.result.type.bytes) if space == "arena" else 1
        span, staying = range(start, start + length), []
        for allocation in self._allocations:
            if (
                allocation[0] == space
                and allocation[1].start < span.stop
                and span.start < allocation[1].stop
            ):
                self._lost[id(allocation[2])] = allocation[2]
            else:
                staying.append(allocation)
        self._allocations = [*staying, (space, span, array)]
        for tensor in op.inputs():  # a kernel reads while it writes
            self._read(tensor)
