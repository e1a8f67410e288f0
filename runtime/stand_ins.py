"""What a loaded function returns in place of the model's own classes, which it does not have."""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any


class Fields(dict[str, Any]):
    """A dict that can be read by key, by attribute or by position, like a Hugging Face output."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no {name!r} among {', '.join(self)}.") from None

    def __getitem__(self, key: str | int | slice) -> Any:
        return (
            tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)
        )


def named_tuple(name: str, fields: tuple[str, ...], values: Sequence[Any]) -> tuple[Any, ...]:
    return _tuple_class(name, fields)(*values)


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> type:
    made: Any = namedtuple(name, fields, rename=True)
    # Pickle would look for the class by its name, and a worker could not return the result.
    made.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))
    return made
