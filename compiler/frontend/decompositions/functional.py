"""Builds a graph without writes from expansions, which may have some.

    row = x[2]; row.add_(1); return x * row

becomes

    row = select(x, 0, 2); x1 = select_scatter(x, add(row, 1), 0, 2); mul(x1, select(x1, 0, 2))

A write goes back through each view to the tensor that owns the memory. The other views of that are
taken again when they are next read.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from ....errors import CompileError
from ..fx.calls import SYMBOLIC, map_values
from ..fx.core import number
from ..fx.locations import source_of
from ..torch_compat import FakeTensor
from .expansion import Kind, Ref, Step
from .table import aten
from .write_back import Unwritable, inverse_of, require_distinct, through_positions

_SOURCE = "stack_trace", "nn_module_stack"


@dataclass(eq=False)
class Value:
    """A tensor's layout, and where its elements come from."""

    example: FakeTensor
    """A fake tensor with the strides that eager PyTorch would give this value."""
    node: Node
    base: "Value | None" = None
    """The value that this is a view of, as the `part`-th result of the step `view`."""
    view: Step | None = None
    part: int | None = None
    version: int = 0
    """How many writes to its memory `node` has seen."""
    requires_grad: bool = False
    """Tracked because it affects how PyTorch decomposes a matmul with a weight."""

    def __post_init__(self) -> None:
        self.owner: Value = self if self.base is None else self.base.owner


@dataclass(eq=False)
class Tensor:
    """A tensor object as the model sees it. In-place views like `squeeze_` rebind its value."""

    value: Value


class FunctionalGraph:
    def __init__(self, call: Callable[..., Any], constant: Callable[[Step], Node]) -> None:
        """`call` runs a function on tensors of this graph, and `constant` gives a step's node."""
        self.graph, self._call, self._constant = Graph(), call, constant
        self.origin: Node | None = None
        """The exported node whose source line new nodes get."""
        self._numbers: dict[Hashable, Node] = {}

    def add(self, kind: str, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        name = getattr(getattr(target, "overloadpacket", None), "__name__", None)
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs), name)
        node.meta["val"] = example
        if self.origin is not None:
            node.meta |= {x: self.origin.meta[x] for x in _SOURCE if x in self.origin.meta}
        return node

    def tensors_of(self, node: Node, base: Value | None = None, view: Step | None = None) -> Any:
        """The node's result: a tensor, a number, or a list of those."""

        def result(node: Node, part: int | None) -> Any:
            if not isinstance(example := node.meta["val"], FakeTensor):
                return example
            version, requires_grad = (
                (base.owner.version, base.requires_grad) if base else (0, False)
            )
            return Tensor(Value(example, node, base, view, part, version, requires_grad))

        if not isinstance(node.meta["val"], list | tuple):
            return result(node, None)
        return [result(self._item(node, n), n) for n in range(len(node.meta["val"]))]

    def nodes(self, arguments: Any) -> Any:
        return map_values(arguments, self._node)

    def replay(self, steps: Sequence[Step], tensors: list[Tensor]) -> None:
        """Adds the steps to the graph. `tensors` holds the operands, and gets their results."""
        for step in steps:
            args, kwargs = resolved((step.args, step.kwargs), tensors)
            match step.kind:
                case Kind.WRITE:
                    self._write(args[0].value, args[1].value)
                case Kind.REBIND:
                    args[0].value = args[1].value
                case Kind.FRESH:
                    tensors.append(Tensor(Value(step.example, self._node(args[0]))))
                case Kind.CONSTANT:
                    tensors.append(self.tensors_of(self._constant(step)))
                case _:
                    made = self._operator(step, args, kwargs)
                    tensors += (x for x in _listed(made) if isinstance(x, Tensor))

    def _operator(self, step: Step, args: Any, kwargs: Any) -> Any:
        if step.kind is Kind.CALL:
            args, kwargs = self.nodes((args, kwargs))
            node = self.add("call_function", step.operator, args, kwargs, step.example)
            node.meta["symbols"] = step.symbols
            return self.tensors_of(node)
        base = args[0].value
        if step.operator is aten.as_strided.default:  # it addresses the memory, and not its operand
            base = base.owner
            step = replace(step, args=(*step.args[:3], step.example.storage_offset()), kwargs={})
        return self.tensors_of(self._view(step, base), base, step)

    def _view(self, step: Step, base: Value) -> Node:
        operand = self._current(base)
        if step.operator is aten.as_strided.default:
            operand = self._laid_out(base)
        args, kwargs = self.nodes((step.args[1:], step.kwargs))
        return self.add("call_function", step.operator, (operand, *args), kwargs, step.example)

    def _laid_out(self, owner: Value) -> Node:
        """A node whose example has the owner's own strides."""
        if owner.node.meta["val"] is not owner.example:
            owner.node = self.add(
                "call_function", aten.alias.default, [owner.node], {}, owner.example
            )
        return owner.node

    def _item(self, node: Node, n: int) -> Node:
        return self.add("call_function", operator.getitem, (node, n), {}, node.meta["val"][n])

    def _node(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._current(argument.value)
        if not isinstance(argument, SYMBOLIC):
            return argument
        if not (formula := argument.node.expr).free_symbols:
            return argument.node.pytype(formula)
        if (key := (type(argument), formula)) not in self._numbers:
            self._numbers[key] = self.add("call_function", number, (), {}, argument)
        return self._numbers[key]

    def _current(self, value: Value) -> Node:
        stale, version = list[Value](), value.owner.version
        while (view := stale[-1].base if stale else value) and view.version != version:
            stale.append(view)
        for view in reversed(stale):
            assert view.view is not None and view.base is not None
            node = self._view(view.view, view.base)
            view.node = node if view.part is None else self._item(node, view.part)
            view.version = version
        return value.node

    def _write(self, target: Value, source: Value) -> None:
        views: list[Any] = []  # from the owner to the target
        while (view := views[0].base if views else target) and view.base is not None:
            views.insert(0, view)
        try:
            node = self._written_back(views, self._current(source))
        except Unwritable as why:
            assert self.origin is not None
            raise CompileError(
                f"The model writes through {why}, at {source_of(self.origin)}.\n"
                "Write to a clone, or through a slice."
            ) from None
        target.owner.node = node
        target.owner.version += 1

    def _written_back(self, views: list[Any], node: Node) -> Node:
        """The owner's value after the last of `views` has been given that of `node`."""
        inverses: list[Any] = [inverse_of(x.view, x.base.example) for x in views]
        count = inverses.index(None) if None in inverses else len(views)
        if count < len(views):
            require_distinct(views[-1].example, [x.view for x in views])
            inverse = through_positions([(x.view, x.part) for x in views[count:]])
            node = self._update(inverse, views[count], Value(views[-1].example, node))
        for value, inverse in reversed([*zip(views[:count], inverses, strict=False)]):
            more = *([] if value.part is None else [value.part]), *value.view.args[1:]
            node = self._update(inverse, value, Value(value.example, node), *more)
        return node

    def _update(self, inverse: Any, view: Any, new: Value, *more: Any) -> Node:
        """The new value of the base of `view`, after `new` has been written to the view."""
        is_strided = view.view.operator is aten.as_strided.default
        old = self._laid_out(view.base) if is_strided else self._current(view.base)
        operands = Tensor(Value(view.base.example, old)), Tensor(new)
        return self._node(self._call(inverse, (*operands, *more), {}))


def resolved(arguments: Any, tensors: Sequence[Tensor]) -> Any:
    return map_values(arguments, lambda x: tensors[x.n] if type(x) is Ref else x)


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list) else [result]
