"""How Dynamo expects a tensor to lie in memory.

Only the expressions of symbolic sizes are read. Comparing the sizes themselves would add guards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..torch_compat import memory_id

# Stands in for a size that comes from data, where only the order of the strides matters.
_TYPICAL_SIZE = 8


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def storage_of(node: Any) -> int | None:
    example = example_of(node)
    is_plain = isinstance(example, torch.Tensor) and example.layout is torch.strided
    return memory_id(example) if is_plain else None


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def hint_of(size: Any) -> int:
    """The value of a size in the call that Dynamo traced."""
    return (size.node.hint or _TYPICAL_SIZE) if isinstance(size, torch.SymInt) else size


def value_of(expression: Any, symbols: Mapping[Any, int]) -> int:
    if isinstance(expression, int):
        return expression
    values = {x: symbols.get(x, _TYPICAL_SIZE) for x in expression.free_symbols}
    return int(expression.xreplace(values))


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any

    @staticmethod
    def of(node: Node) -> "Layout":
        tensor = example_of(node)
        shape, strides = (list(map(expression_of, x)) for x in (tensor.shape, tensor.stride()))
        return Layout(tensor.dtype, shape, strides, expression_of(tensor.storage_offset()))

    @property
    def symbols(self) -> set[Any]:
        parts = *self.shape, *self.strides, self.offset
        return {symbol for part in parts for symbol in getattr(part, "free_symbols", ())}

    def order(self, symbols: Mapping[Any, int]) -> list[int]:
        """The axes by decreasing stride. Those of size 1 or stride 0 stay where they are."""
        shape, strides = self._values(symbols)
        axes = list(range(len(shape)))
        moving = [axis for axis in axes if shape[axis] > 1 and strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda n: -strides[n]), strict=True):
            axes[place] = axis
        return axes

    def is_dense(self, symbols: Mapping[Any, int]) -> bool:
        tensor = torch.empty_strided(*self._values(symbols), device="meta")
        return tensor.permute(self.order(symbols)).is_contiguous()

    def view_of(self, base: torch.Tensor, start: Any, symbols: Mapping[Any, int]) -> torch.Tensor:
        """A view of `base` with this layout.

        `start` is the storage offset that Dynamo has for `base`, which may differ from the real
        one.
        """
        shift = (int(base.storage_offset()) - value_of(start, symbols)) * base.itemsize
        offset = value_of(self.offset, symbols) + shift // self.dtype.itemsize
        if self.dtype == base.dtype:
            return base.as_strided(*self._values(symbols), offset)
        view: Any = torch.empty(0, dtype=self.dtype)
        return view.set_(base.untyped_storage(), offset, *self._values(symbols))

    def _values(self, symbols: Mapping[Any, int]) -> tuple[list[int], list[int]]:
        shape, strides = ([value_of(x, symbols) for x in xs] for xs in (self.shape, self.strides))
        return shape, strides


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor if order == sorted(order) else tensor.permute(*order)


def from_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return in_order(tensor, sorted(range(len(order)), key=order.__getitem__))
