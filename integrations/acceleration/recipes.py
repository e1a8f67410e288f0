"""Makes the examples and the dynamic shapes for `compile` from one real call."""

import inspect
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...compiler.frontend.capture.examples import own_copy, resized
from ...compiler.frontend.capture.records import Record, as_records
from ...compiler.frontend.comparison.eager import running_a_copy
from ...compiler.frontend.recipes import Recipe
from ...compiler.frontend.state.isolation import Original
from ...compiler.frontend.torch_compat import pytree
from ...compiler.progress import Progress
from ...errors import CompileError
from .axes import Group, Shapes, dynamic_axes, name_of
from .calls import is_array, names_of_tensors, tensors_in, with_tensors


class Recipes:
    def __init__(
        self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._model, self._arguments = model, (tuple(args), dict(kwargs))
        self._tensors = list(map(own_copy, tensors_in(self._arguments)))
        self._shapes = [list(x.shape) for x in self._tensors]
        self.filled_argument: int | None = None
        """The position of a mapping argument that the model adds its results to, and returns."""

    def model_takes_the_call(self) -> bool:
        with self._running() as copy:
            return self._runs(copy, self._shapes)

    def __iter__(self) -> Iterator[Recipe]:
        """The recipes to try, the most dynamic first. The last has only the sizes of this call."""
        with Progress(0) as progress, self._running() as copy:
            progress.begin("dynamic axes")
            found = dynamic_axes(self._tensors, self._names(), lambda x: self._runs(copy, x))
            if not found.groups:  # then no run has shown what it does to its arguments
                self._runs(copy, self._shapes)
        batches = [x for x in found.groups if all(axis.position == 0 for axis in x)]
        attempts = [
            (found.groups, found.shapes),
            (found.groups, self._shapes),
            (batches, self._shapes),
            ([], self._shapes),
        ]
        for n, attempt in enumerate(attempts):
            if attempt not in attempts[:n]:
                yield self._recipe(*attempt)

    def _running(self) -> AbstractContextManager[torch.nn.Module]:
        return running_a_copy(Original(self._model), may_be_random=True)

    def _names(self) -> list[str]:
        args, kwargs = self._arguments
        parameters = [*inspect.signature(self._model.forward).parameters, *[""] * len(args)]
        named = [*zip(parameters, args, strict=False), *kwargs.items()]
        return [x for name, value in named for x in names_of_tensors(value, name)]

    def _resized(self, shapes: Shapes) -> Any:
        tensors = map(own_copy, map(resized, self._tensors, shapes))
        return with_tensors(self._arguments, list(tensors))

    def _runs(self, model: torch.nn.Module, shapes: Shapes) -> bool:
        args, kwargs = self._resized(shapes)
        given = tensors_in(arguments := [*args, *kwargs.values()])
        try:
            result = model(*args, **kwargs)
        except Exception:
            return False
        for n, argument in enumerate(arguments):
            if set(map(id, tensors_in(argument))) <= set(map(id, given)):
                continue
            if argument is not result or not isinstance(argument, MutableMapping):
                raise CompileError(
                    f"The model puts a tensor into the {type(argument).__name__} that it is "
                    "given, which compiled code cannot.\nReturn that tensor instead."
                )
            self.filled_argument = n
        return True

    def _recipe(self, groups: Sequence[Group], shapes: Shapes) -> Recipe:
        args, kwargs = self._resized(shapes)
        names, axes = list[str](), [dict[int, str]() for _ in shapes]
        for group in groups:
            names.append(name_of(group, self._tensors, names))
            for tensor, position in group:
                axes[tensor][position] = names[-1]
        if not groups:
            return Recipe(self._model, args, kwargs)
        own_args, own_kwargs = _entries((args, kwargs), iter(axes))
        named = inspect.signature(self._model.forward).bind(*own_args, **own_kwargs).arguments
        return Recipe(self._model, args, kwargs, dict(named))


def _entries(value: Any, axes: Iterator[dict[int, str]]) -> Any:
    """The part of `dynamic_shapes` for a value. Any container but the plain ones gets a list."""
    if is_array(value):
        return next(axes)
    if isinstance(value := as_records(value), Record):
        return [_entries(x, axes) for x in value.values]
    if (node := pytree.SUPPORTED_NODES.get(type(value))) is None:
        return None
    items, context = node.flatten_fn(value)
    entries = [_entries(x, axes) for x in items]
    return node.unflatten_fn(entries, context) if _is_built_in(value) else entries


def _is_built_in(value: object) -> bool:
    return type(value).__module__ in ("builtins", "collections")
