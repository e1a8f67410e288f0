"""A signature as plain data, for JSON. Reading it back needs none of the model's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ...errors import InputError
from ..call.arrays import dtype_name, dtype_named
from ..call.signature import DynamicAxis, Input, Output, Signature, Size
from ..call.trees import Branch, Constant, Leaf, Number, Tree, tuple_of
from ..stand_ins import Fields, named_tuple


def to_plain(signature: Signature) -> dict[str, Any]:
    return {
        "parameters": {name: _plain_tree(tree) for name, tree in signature.parameters.items()},
        "positional": list(signature.positional),
        "inputs": list(map(_plain_input, signature.inputs)),
        "sizes": list(map(asdict, signature.sizes)),
        "result": _plain_tree(signature.result),
        "outputs": [
            {"dtype": dtype_name(x.dtype), "rank": x.rank, "is_found": x.is_data_dependent}
            for x in signature.outputs
        ],
    }


def from_plain(plain: dict[str, Any]) -> Signature:
    def axis(x: Any) -> int | DynamicAxis:
        return x if isinstance(x, int) else DynamicAxis(**x | {"size": Size(**x["size"])})

    return Signature(
        {name: _tree(tree) for name, tree in plain["parameters"].items()},
        plain["positional"],
        [Input(**_typed(x | {"shape": tuple(map(axis, x["shape"]))})) for x in plain["inputs"]],
        [Size(**size) for size in plain["sizes"]],
        _tree(plain["result"]),
        [Output(_typed(x)["dtype"], x["rank"], x["is_found"]) for x in plain["outputs"]],
    )


def _plain_input(input: Input) -> dict[str, Any]:
    return asdict(input) | {"dtype": dtype_name(input.dtype)}


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"dtype": dtype_named(fields["dtype"])}


def _plain_tree(tree: Tree) -> dict[str, Any]:
    if isinstance(tree, Leaf):
        return {"kind": "number" if isinstance(tree, Number) else "tensor"}
    if isinstance(tree, Constant):
        if isinstance(tree.value, float):  # JSON has no infinity and no NaN
            return {"kind": "float", "value": float.__repr__(tree.value)}
        return {"kind": "constant", "value": tree.value}
    plain: dict[str, Any] = {"children": list(map(_plain_tree, tree.children))}
    if tree.keys is not None:
        return plain | {"kind": "dict", "keys": list(tree.keys)}
    if tree.fields:
        name = {"name": tree.name or tree.type.__name__, "keys": list(tree.fields)}
        return plain | name | {"kind": "named" if issubclass(tree.type, tuple) else "fields"}
    return plain | {"kind": "list" if tree.type is list else "tuple"}


def _key(plain: Any) -> Any:
    return tuple(map(_key, plain)) if isinstance(plain, list) else plain


def _tree(plain: dict[str, Any]) -> Tree:
    children, keys = list(map(_tree, plain.get("children", ()))), _key(plain.get("keys", []))
    match plain["kind"]:
        case "tensor":
            return Leaf()
        case "number":
            return Number()
        case "constant":
            return Constant(plain["value"])
        case "float":
            return Constant(float(plain["value"]))
        case "dict":
            return Branch(dict, children, keys, list, lambda x: dict(zip(keys, x, strict=True)))
        case "named":
            make = partial(named_tuple, plain["name"], keys)
            return Branch(tuple, children, None, list, make, keys, plain["name"])
        case "fields":
            take = partial(_values_of, plain["name"], keys)
            return Branch(
                object,
                children,
                None,
                take,
                lambda x: Fields(zip(keys, x, strict=True)),
                keys,
                plain["name"],
            )
        case "list":
            return Branch(list, children, None, list, list)
        case "tuple":
            return tuple_of(children)
        case unknown:
            raise ValueError(f"a tree has no {unknown}")


def _values_of(name: str, fields: Sequence[str], value: Any) -> list[Any]:
    try:
        return [value[x] if isinstance(value, Mapping) else getattr(value, x) for x in fields]
    except (KeyError, AttributeError):
        raise InputError(
            f"Expected a {name}, or a mapping with the keys {list(fields)}, "
            f"but got a {type(value).__name__} without them."
        ) from None
