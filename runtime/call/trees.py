"""The shape of nested arguments and results: containers, with tensors and constants as leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from ...errors import InputError


@dataclass(frozen=True)
class Leaf:
    """A tensor in a tree, which stands for the next one in the flat list."""

    def gather(self, value: Any, path: str, leaves: list[Any]) -> None:
        leaves.append(value)

    def build(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


@dataclass(frozen=True)
class Number(Leaf):
    """A result that is a Python number, such as a size. It is computed as a 0-d tensor."""

    def build(self, leaves: Iterator[Any]) -> Any:
        return next(leaves).item()


@dataclass(frozen=True)
class Constant:
    """A value that is no tensor. Export compiles it into the graph."""

    value: Any

    def gather(self, value: Any, path: str, leaves: list[Any]) -> None:
        if type(value) is not type(self.value) or repr(value) != repr(self.value):
            came = (
                repr(value)
                if isinstance(value, int | float | str | None)
                else f"a {type(value).__name__}"
            )
            raise InputError(
                f"{path} is {came}, but was compiled as the constant {self.value!r}.\n"
                "Pass the same value, or compile again with the new one."
            )

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.value


@dataclass(frozen=True)
class Branch:
    """A container in a tree. A mapping has `keys`, and other children are taken in order."""

    type: type
    children: Sequence[Tree]
    keys: Sequence[Any] | None
    take_apart: Callable[[Any], Sequence[Any]]
    put_together: Callable[[list[Any]], Any]
    fields: Sequence[str] = ()
    """The field names of the children, for a container such as a named tuple or a dataclass."""
    name: str = ""
    """The name of the original class, if `type` only stands in for it."""

    @cached_property
    def _holds_only_tensors(self) -> bool:
        return all(isinstance(child, Leaf) for child in self.children)

    def gather(self, value: Any, path: str, leaves: list[Any]) -> None:
        if self.keys is not None:
            if not isinstance(value, Mapping) or set(value) != set(self.keys):
                came = (
                    f"the keys {list(value)}"
                    if isinstance(value, Mapping)
                    else f"a {type(value).__name__}"
                )
                raise InputError(
                    f"{path} must be a mapping with the keys {list(self.keys)}, but got {came}."
                )
            items = [value[key] for key in self.keys]
        elif isinstance(value, tuple | list if self.type in (tuple, list) else self.type):
            items = self.take_apart(value)
        else:
            raise InputError(
                f"{path} must be a {self.type.__name__}, but got a {type(value).__name__}."
            )
        if len(items) != len(self.children):
            raise InputError(
                f"{path} must hold {len(self.children)} items, but holds {len(items)}."
            )
        if self._holds_only_tensors:
            return leaves.extend(items)
        for key, child, item in zip(
            self.keys or range(len(items)), self.children, items, strict=True
        ):
            child.gather(item, f"{path}[{key!r}]", leaves)

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.put_together([child.build(leaves) for child in self.children])


Tree: TypeAlias = Leaf | Constant | Branch


def tuple_of(children: Sequence[Tree]) -> Branch:
    return Branch(tuple, children, None, list, tuple)


def leaves_of(
    tree: Tree, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Leaf | Constant]]:
    """Each leaf of `tree`, with its path of keys, fields and positions."""
    if not isinstance(tree, Branch):
        yield path, tree
        return
    keys = tree.keys or tree.fields or range(len(tree.children))
    for key, child in zip(keys, tree.children, strict=True):
        yield from leaves_of(child, (*path, key))
