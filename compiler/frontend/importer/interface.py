"""Describes the exported program's arguments and results in the runtime's terms."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from xdsl.ir import SSAValue

from ....dialects.graph import FuncOp
from ....dialects.index import Expr
from ....dialects.tensor import type_of
from ....errors import CompileError, InputError
from ....runtime.call.arrays import has_own_operators
from ....runtime.call.signature import DynamicAxis, Input, Signature, Size
from ....runtime.call.trees import Branch, Constant, Leaf, Number, Tree, leaves_of
from ...assembly import outputs_of
from ..capture.captured import Captured
from ..capture.records import Record
from ..fx.storage import addressed_inputs, reshaped_inputs
from ..shapes.inputs import TensorInput
from ..shapes.served import Served
from ..shapes.sizes import Sizes, as_affine
from ..torch_compat import pytree


class Interface:
    def __init__(self, captured: Captured) -> None:
        call = (program := captured.program).module_call_graph[0].signature
        assert call is not None
        args, kwargs = call.in_spec.children()
        given = call.forward_arg_names or [f"arg{n}" for n in range(args.num_children)]
        names = [*given[: args.num_children], *kwargs.context]
        self._positional = _positional(captured, names, args.num_children)

        specs = program.graph_signature
        arguments = [spec.arg for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
        leaves = iter(list(map(_leaf, arguments)))
        children = [*args.children(), *kwargs.children()]
        self._parameters = {
            name: _tree(spec, leaves) for name, spec in zip(names, children, strict=True)
        }

        paths = [path for name, tree in self._parameters.items() for path in _paths(tree, name)]
        nodes = {node.name: node for node in program.graph.nodes}
        self.inputs = [
            TensorInput(path, nodes[argument.name], leaf)
            for leaf, (path, argument) in enumerate(zip(paths, arguments, strict=True))
            if isinstance(argument, TensorArgument)
        ]
        self._out_spec, self._program = call.out_spec, captured.program
        self._examples = captured.given and captured.given.leaves
        self._results = [
            spec.arg for spec in specs.output_specs if spec.kind is OutputKind.USER_OUTPUT
        ]

    def axes(self, sizes: Sizes) -> list[list[Expr]]:
        """The extents of each input. The first variant's extents are used for all variants."""
        return [
            [
                sizes.own_sizes.get((x.leaf, n)) or sizes.of(extent)
                for n, extent in enumerate(x.node.meta["val"].shape)
            ]
            for x in self.inputs
        ]

    def signature(
        self, function: FuncOp, served: Served, axes: Sequence[Sequence[Expr]]
    ) -> Signature:
        named = {
            name: Size(name, size.least, size.most, served.limits.get(name, ""))
            for name, size in served.sizes.ranges.items()
        }
        written = {write.target for write in function.writes}
        addressed, reshaped = addressed_inputs(self._program), reshaped_inputs(self._program)

        def describe(input: TensorInput, value: SSAValue, extents: Sequence[Expr]) -> Input:
            shape = tuple(_axis(extent, named) for extent in extents)
            uses = value in written, input.leaf in addressed, input.leaf in reshaped
            kind = type(self._examples[input.leaf]) if self._examples else object
            subclass = kind.__name__ if has_own_operators(kind) else ""
            return Input(input.name, type_of(value).dtype.numpy, shape, *uses, subclass)

        inputs = list(map(describe, self.inputs, function.block.args, axes))
        outputs = outputs_of(function)
        result = _tree(self._out_spec, map(_result_leaf, self._results))
        return Signature(
            self._parameters, self._positional, inputs, list(named.values()), result, outputs
        )

    def with_own_classes(self, saved: Signature) -> Signature:
        """The saved signature, with the model's own container classes in place of stand-ins."""
        result = _tree(self._out_spec, (leaf for _, leaf in leaves_of(saved.result)))
        return replace(
            saved, parameters=self._parameters, positional=self._positional, result=result
        )


def _positional(captured: Captured, names: Sequence[str], count: int) -> list[str]:
    """The names of the parameters that a call may pass by position.

    They include the examples that came by name, if the model's signature allows that.
    """
    if captured.module is None:
        return list(names[:count])
    following = list(inspect.signature(captured.module.forward).parameters.values())[count:]
    usable = takewhile(
        lambda p: p.kind is p.POSITIONAL_OR_KEYWORD and p.name in names[count:], following
    )
    return [*names[:count], *(parameter.name for parameter in usable)]


def _result_leaf(argument: Any) -> Tree:
    return _leaf(argument) if isinstance(argument, TensorArgument | ConstantArgument) else Number()


def _leaf(argument: Any) -> Tree:
    if isinstance(argument, TensorArgument):
        return Leaf()
    if isinstance(argument, ConstantArgument):
        return Constant(argument.value)
    raise CompileError(
        f"The model takes {argument.name}, which is neither a tensor nor a constant. "
        "Make it a tensor."
    )


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    if spec.type is Record:
        form, children = spec.context, [_tree(child, leaves) for child in spec.children()]
        keys, names = (form.names, ()) if form.is_mapping else (None, form.names)
        return Branch(form.kind, children, keys, form.values_of, form.instance, names)
    node, context = pytree.SUPPORTED_NODES[spec.type], spec.context

    def take_apart(value: Any) -> Sequence[Any]:
        items, fields = node.flatten_fn(value)
        if fields != context:
            raise InputError(
                f"A {type(value).__name__} holds {fields}, but was compiled for {context}."
            )
        return items

    children = [_tree(child, leaves) for child in spec.children()]
    keys = context if spec.type in (dict, OrderedDict) else None
    keys = context[1] if spec.type is defaultdict else keys
    kind = spec.type if isinstance(spec.type, type) else context  # a named tuple's class

    def put_together(items: list[Any]) -> Any:
        return node.unflatten_fn(items, context)

    return Branch(kind, children, keys, take_apart, put_together, _fields(kind, context, children))


def _fields(kind: type, context: Any, children: Sequence[Tree]) -> Sequence[str]:
    """The field names of a container's children, or () if they have none.

    A dataclass's pytree context lists the fields that are not None first, and a Hugging Face
    output's lists only those.
    """
    first = context[0] if isinstance(context, list) and context else None
    declared = getattr(kind, "__match_args__", None) if issubclass(kind, tuple) else None
    for names in (declared, context, first):
        if isinstance(names, list | tuple) and [*map(type, names)] == [str] * len(children):
            return names
    return ()


def _paths(tree: Tree, path: str) -> Iterator[str]:
    if not isinstance(tree, Branch):
        yield path
        return
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _paths(child, f"{path}[{key!r}]")


def _axis(extent: Expr, sizes: dict[str, Size]) -> int | DynamicAxis:
    if extent.constant is not None:
        return extent.constant
    found = as_affine(extent)
    assert found is not None, "any other axis has a size of its own"
    return DynamicAxis(sizes[found[0].name], *found[1:])
