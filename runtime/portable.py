"""A signature as plain data, for JSON. Reading it back needs none of the model's classes."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from .arrays import BFLOAT16, dtype_name
from .signature import DynamicAxis, Input, Output, Signature, Size
from .trees import Branch, Constant, Leaf, Number, Tree


def to_plain(signature: Signature) -> dict[str, Any]:
    return {
        "parameters": {name: _plain_tree(tree) for name, tree in signature.parameters.items()},
        "positional": list(signature.positional),
        "inputs": [asdict(x) | {"dtype": dtype_name(x.dtype)} for x in signature.inputs],
        "sizes": list(map(asdict, signature.sizes)),
        "result": _plain_tree(signature.result),
        "outputs": [asdict(x) | {"dtype": dtype_name(x.dtype)} for x in signature.outputs],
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
        [Output(**_typed(x)) for x in plain["outputs"]],
    )


def tuple_of(children: Sequence[Tree]) -> Branch:
    return Branch(tuple, children, None, list, tuple)


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    name = fields["dtype"]
    return fields | {"dtype": BFLOAT16 if name == "bfloat16" else np.dtype(name)}


def _plain_tree(tree: Tree) -> dict[str, Any]:
    """A class that is a dictionary, as a Hugging Face output is, becomes a plain one."""
    if isinstance(tree, Leaf):
        return {"kind": "number" if isinstance(tree, Number) else "tensor"}
    if isinstance(tree, Constant):
        return {"kind": "constant", "value": tree.value}
    plain: dict[str, Any] = {"children": list(map(_plain_tree, tree.children))}
    if (keys := tree.keys or tree.fields) and not issubclass(tree.type, tuple):
        return plain | {"kind": "dict", "keys": list(keys)}
    if fields := getattr(tree.type, "__match_args__", None):  # a named tuple, or one of PyTorch's
        return plain | {"kind": "named", "name": tree.type.__name__, "keys": list(fields)}
    return plain | {"kind": {list: "list", dict: "dict"}.get(tree.type, "tuple"), "keys": []}


def _tree(plain: dict[str, Any]) -> Tree:
    children, keys = list(map(_tree, plain.get("children", ()))), plain.get("keys", [])
    match plain["kind"]:
        case "tensor":
            return Leaf()
        case "number":
            return Number()
        case "constant":
            return Constant(plain["value"])
        case "dict":
            return Branch(dict, children, keys, list, lambda x: dict(zip(keys, x, strict=True)))
        case "named":
            return Branch(tuple, children, None, list, namedtuple(plain["name"], keys)._make)
        case "list":
            return Branch(list, children, None, list, list)
        case _:
            return tuple_of(children)
