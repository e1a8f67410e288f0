"""Lets arguments and results lie in dataclasses and in mappings such as a `BatchEncoding`.

Export takes only classes that are registered with it, and to register the user's would change how
the whole process treats them. So export sees a `Record`, and the model sees its own class.
"""

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ..torch_compat import pytree


@dataclass(frozen=True)
class Form:
    kind: Any
    names: tuple[Any, ...]

    @property
    def is_mapping(self) -> bool:
        return issubclass(self.kind, Mapping)

    def values_of(self, instance: Any) -> list[Any]:
        return [instance[x] if self.is_mapping else getattr(instance, x) for x in self.names]

    def instance(self, values: Sequence[Any]) -> Any:
        """Builds an instance from `values`, skipping a dataclass's `__init__`, which has run."""
        named = dict(zip(self.names, values, strict=True))
        if self.is_mapping:
            return self.kind(named)
        made = self.kind.__new__(self.kind)
        for name, value in named.items():
            object.__setattr__(made, name, value)
        return made


@dataclass(frozen=True)
class Record:
    form: Form
    values: list[Any]


def _with_keys(record: Record) -> tuple[list[Any], Form]:
    return [(pytree.SequenceKey(n), x) for n, x in enumerate(record.values)], record.form


pytree.register_pytree_node(
    Record,
    lambda record: (record.values, record.form),
    lambda values, form: Record(form, list(values)),
    serialized_type_name="stepwell.Record",
    flatten_with_keys_fn=_with_keys,
)


def form_of(value: Any) -> Form | None:
    """The class and field names of a container, or None for a leaf or one that export knows."""
    kind = type(value)
    if kind in pytree.SUPPORTED_NODES or isinstance(value, torch.Tensor | torch.nn.Module | type):
        return None
    if isinstance(value, UserDict | dict):
        return Form(kind, tuple(value))
    if not is_dataclass(value) and kind is not SimpleNamespace:
        return None
    declared = (
        [x.name for x in fields(value) if hasattr(value, x.name)] if is_dataclass(value) else []
    )
    return Form(kind, tuple(dict.fromkeys([*declared, *getattr(value, "__dict__", ())])))


def as_records(tree: Any) -> Any:
    def leaf(value: Any) -> Any:
        form = form_of(value)
        return value if form is None else Record(form, as_records(form.values_of(value)))

    return pytree.tree_map(leaf, tree) if any(map(form_of, pytree.tree_leaves(tree))) else tree


def as_instances(tree: Any) -> Any:
    def is_record(value: Any) -> bool:
        return isinstance(value, Record)

    def leaf(value: Any) -> Any:
        return value.form.instance(as_instances(value.values)) if is_record(value) else value

    has_records = any(map(is_record, pytree.tree_leaves(tree, is_record)))
    return pytree.tree_map(leaf, tree, is_leaf=is_record) if has_records else tree


def shapes_for_records(example: Any, shapes: Any) -> Any:
    """Converts the `dynamic_shapes` entry of each `Record` to the list that export wants.

    Users give a dictionary, or an instance of the record's class.
    """
    if isinstance(example, Record):
        form = example.form
        if isinstance(shapes, form.kind) and not form.is_mapping:
            shapes = [getattr(shapes, name, None) for name in form.names]
        elif isinstance(shapes, Mapping | None):
            if stray := [name for name in shapes or () if name not in form.names]:
                raise ValueError(f"a {form.kind.__name__} has no {stray[0]!r}")
            shapes = [(shapes or {}).get(name) for name in form.names]
        return list(shapes_for_records(example.values, shapes))
    if shapes is None:
        return pytree.tree_map(
            lambda x: shapes_for_records(x, None) if isinstance(x, Record) else None,
            example,
            is_leaf=lambda x: isinstance(x, Record),
        )
    if type(example) is dict and isinstance(shapes, dict):
        return {x: shapes_for_records(example.get(x), entry) for x, entry in shapes.items()}
    if (
        type(example) in (list, tuple)
        and type(shapes) in (list, tuple)
        and len(shapes) == len(example)
    ):
        return type(shapes)(map(shapes_for_records, example, shapes))
    return shapes
