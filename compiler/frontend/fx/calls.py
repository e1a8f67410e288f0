"""Reads what an fx node calls, and the dtypes that it works in."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from ....dialects.tensor import DType
from ..torch_compat import FakeTensor, FakeTensorMode, pytree, schema_of

DTYPES: dict[torch.dtype, DType] = {getattr(torch, x.value): x for x in DType if x.is_pytorchs}
SYMBOLIC = torch.SymInt | torch.SymBool | torch.SymFloat


class MissingOperand(Exception):
    """An operand could not be imported, and that is reported already."""


class Unsupported(Exception):
    """A node cannot be imported. The text, if any, says what about it is the trouble."""


def name_of(node: Node) -> str:
    """Such as `aten.add`. The operators that Stepwell adds belong to that dialect too."""
    packet = getattr(node.target, "overloadpacket", None)
    name = str(packet or getattr(node.target, "__name__", node.target))
    return "aten" + name.removeprefix("stepwell") if name.startswith("stepwell.") else name


def map_values(arguments: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to the leaves of nested arguments, whatever they are."""
    return map_aggregate(arguments, function)


def graph_modules(program: ExportedProgram) -> list[GraphModule]:
    return [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def targets_in(program: ExportedProgram) -> set[Any]:
    return {node.target for module in graph_modules(program) for node in module.graph.nodes}


def is_random(target: Any) -> bool:
    """Attention and dropout are tagged as random, too, but are so only in training."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return is_tagged and not re.search("dropout|attention|rrelu|lstm|gru|rnn", str(target))


def draws_random_numbers(module: torch.nn.Module) -> bool:
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    return any(is_random(node.target) for graph in graphs for node in graph.nodes)


def user_inputs(program: ExportedProgram) -> list[Node]:
    """One for each leaf of the arguments."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [x for x, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT]


def outputs_of(nodes: Graph) -> Sequence[Any]:
    (values,) = nodes.output_node().args
    assert isinstance(values, Sequence)
    return values


def fake_mode_of(program: ExportedProgram) -> FakeTensorMode:
    """That of its examples. It knows what the trace has found out about their sizes."""
    examples = (x for node in program.graph.nodes for x in pytree.tree_leaves(node.meta.get("val")))
    modes = (x.fake_mode for x in examples if isinstance(x, FakeTensor))
    return next(modes, None) or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if (schema := schema_of(operator)) is None or not schema.is_mutable:
        return []
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | dict(kwargs)
    written = [
        given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write
    ]
    return [x for x in pytree.tree_leaves(written) if x is not None]


def _schema(node: Node) -> list[Any]:
    return schema_of(node.target).arguments


def _name(parameter: Any) -> str:
    return "input" if parameter.name == "self" else parameter.name


def defaults(node: Node) -> dict[str, Any]:
    return {_name(p): p.default_value for p in _schema(node) if p.has_default_value()}


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument under its name in the operator's schema, with `input` for `self`."""
    positional = dict(zip(map(_name, _schema(node)), node.args, strict=False))
    return defaults(node) | positional | dict(node.kwargs)
