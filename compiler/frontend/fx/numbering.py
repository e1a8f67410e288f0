"""Value numbering on exported graphs: two nodes with one number compute the same tensor."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ....runtime.call.arrays import from_torch
from ..torch_compat import is_fake, without_modes
from .calls import SYMBOLIC, draws_random_numbers, is_random, name_of
from .storage import is_wrapper, memory_of, plain_tensors_in, written_by

# Each of these gives its operand's values if it gives its operand's shape and dtype.
_PERHAPS_IDENTITIES = {
    f"aten.{name}"
    for name in (
        *("alias", "detach", "detach_", "contiguous", "to", "type_as", "slice", "narrow"),
        *("expand", "expand_as", "view", "view_as", "reshape", "reshape_as", "flatten"),
    )
}


class Numbering:
    """A value numbering, keyed by an operator, its operands, and the last write to each operand."""

    def __init__(
        self,
        constant_of: Callable[[Node], Any],
        sizes: Mapping[sympy.Symbol, sympy.Expr] | None = None,
        table: dict[Hashable, int] | None = None,
    ) -> None:
        """`sizes` replaces symbols. Graphs can be compared if they are numbered in one `table`."""
        self._constant_of, self._sizes = constant_of, dict(sizes or {})
        self._table = {} if table is None else table
        self._numbers: dict[Node, Hashable] = {}
        self._last_writes: dict[int | None, Hashable] = {}
        self._varying: set[Hashable] = set()
        """The value numbers that depend on the inputs or on the state."""
        self._draws = 0
        """The count of random operators so far in this call. Each gets its own value number."""
        self._lasting: dict[int | None, Hashable] = {}
        """The key of each storage that outlives the call: inputs, and the model's own tensors."""

    def add_call(self, nodes: Iterable[Node], inputs: Mapping[Node, Hashable]) -> Hashable:
        """Numbers the nodes of one call. Returns what they write to inputs and to state."""
        nodes, self._draws = [node for node in nodes if node.op != "output"], 0
        written = {memory_of(target) for node in nodes for target in written_by(node)}
        for node in nodes:
            if node in inputs or node.op == "placeholder":
                key = ("input", inputs[node]) if node in inputs else self._stored(node)
                is_varying = node in inputs or memory_of(node) in written
                self._numbers[node] = self._number(key, is_varying)
                self._lasting[memory_of(node)] = key
            elif node.op == "get_attr":
                self._numbers[node] = self._number(self._stored(node), False)
            else:
                self._add_operator(node)
        lasting = (x for x in self._last_writes if x in self._lasting)
        return frozenset((self._lasting[x], self._last_writes[x]) for x in lasting)

    def end_call(self, stale: Hashable) -> None:
        """Ends a call: each value that depends on the inputs or the state is numbered `stale`."""
        self._varying.add(stale)
        for node, number in self._numbers.items():
            if number in self._varying and not self._is_state(node, number):
                self._numbers[node] = stale
        self._last_writes = {
            memory: stale if number in self._varying else number
            for memory, number in self._last_writes.items()
            if memory not in self._lasting
        }

    def assign(self, node: Node, number: Hashable) -> None:
        self._numbers[node] = number
        self._last_writes.pop(memory_of(node), None)

    def value(self, value: Any) -> Hashable:
        """A key for the current value of a node's tensor, or for any other argument."""
        example = value.meta.get("val") if isinstance(value, Node) else value
        if isinstance(example, SYMBOLIC) and not free_unbacked_symbols(example):
            return str(sympy.expand(example.node.expr.xreplace(self._sizes)))
        if isinstance(example, SYMBOLIC) and not isinstance(value, Node):
            return str(example.node.expr)
        if isinstance(value, Node) and not isinstance(example, int | float):
            return self._numbers[value], self._last_writes.get(memory_of(value))
        if isinstance(value, list | tuple):
            return tuple(map(self.value, value))
        return _contents(value) if isinstance(value, torch.Tensor) else repr(example)

    def _is_state(self, node: Node, number: Hashable) -> bool:
        key: Any = self._lasting.get(memory_of(node))
        return key is not None and key[0] != "input" and self._table[key] == number

    def _stored(self, node: Node) -> tuple[Hashable, ...]:
        match found := self._constant_of(node):
            case GraphModule():
                inner = Numbering(lambda x: getattr(found, str(x.target)), self._sizes, self._table)
                inputs = found.graph.find_nodes(op="placeholder")
                writes = inner.add_call(found.graph.nodes, {x: n for n, x in enumerate(inputs)})
                return "graph", writes, inner.value(found.graph.output_node().args)
            case torch.Tensor():
                return "constant", _contents(found)
        return "named", str(found)

    def _add_operator(self, node: Node) -> None:
        key = node.target, self.value(node.args), self.value(sorted(node.kwargs.items()))
        operands = node.all_input_nodes
        read = (x for n in operands if not _is_size(n) for x in self.value(n))  # pyright: ignore
        if draws := is_random(node.target) or any(map(self._has_random_operators, operands)):
            self._draws += 1
        is_varying = draws or not self._varying.isdisjoint(read)
        self._numbers[node] = number = self._number((key, draws and self._draws), is_varying)
        for target in (written := written_by(node)):
            self._last_writes[memory_of(target)] = number
        is_in_place = len(written) == 1 and memory_of(node) == memory_of(written[0])
        if is_in_place and self._is_typed_as(node, written[0]):
            self._numbers[node] = self._numbers[written[0]]
        elif name_of(node) in _PERHAPS_IDENTITIES and self._is_typed_as(node, operands[0]):
            if memory_of(node) != memory_of(operands[0]):
                self._last_writes[memory_of(node)] = self._last_writes.get(memory_of(operands[0]))
            self._numbers[node] = self._numbers[operands[0]]

    def type(self, node: Node) -> Hashable:
        tensor = node.meta.get("val")
        return (
            (tensor.dtype, self.value(tensor.shape))
            if torch.is_tensor(tensor)
            else self.value(node)
        )

    def _has_random_operators(self, node: Node) -> bool:
        inner = self._constant_of(node) if node.op == "get_attr" else None
        return isinstance(inner, GraphModule) and draws_random_numbers(inner)

    def _is_typed_as(self, node: Node, other: Node) -> bool:
        return torch.is_tensor(node.meta.get("val")) and self.type(node) == self.type(other)

    def _number(self, key: Hashable, is_varying: bool) -> int:
        number = self._table.setdefault(key, len(self._table))
        if is_varying:
            self._varying.add(number)
        return number


def _is_size(node: Node) -> bool:
    number = node.meta.get("val")
    if isinstance(number, SYMBOLIC):
        return not free_unbacked_symbols(number)
    return isinstance(number, int | float)


def _contents(tensor: torch.Tensor) -> Hashable:
    if is_fake(tensor) or tensor.layout is not torch.strided:
        return id(tensor)
    with without_modes():
        return digest_of(tensor)


def digest_of(tensor: Any) -> str:
    if is_wrapper(tensor):
        parts = list(map(digest_of, plain_tensors_in(tensor)))
        return f"{type(tensor)} {tensor.__tensor_flatten__()} {parts}"
    data = np.ascontiguousarray(from_torch(tensor)).reshape(-1).view(np.uint8)
    return f"{tensor.dtype}{list(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"
