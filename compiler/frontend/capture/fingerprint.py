"""A digest of all that the import reads from an exported graph, its weights included."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from ....runtime.threads.quotas import usable_cores
from ..fx.calls import SYMBOLIC
from ..fx.core import number
from ..fx.numbering import digest_of
from ..torch_compat import HigherOrderOperator, OpOverload, pytree, saved_guards
from .captured import Captured
from .records import as_records

# What these mean is fixed by the versions of PyTorch and Stepwell.
_NAMESPACES = {"aten", "prims", "stepwell"}
_MODULES = {"_operator", "builtins", "math", "torch"}
_SHOWN_WHOLE = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class _Opaque(Exception):
    """Raised if something in the graph may behave differently next time, yet look the same."""


def fingerprint(captured: Captured) -> str | None:
    """A digest of the captured graph and its weights, or None if no digest would be reliable.

    The graph is hashed before decomposition if possible. The body of a custom operator shows only
    afterwards, and so does what a tensor subclass computes.
    """
    with suppress(_Opaque):
        return _fingerprint(captured, captured.program.graph, _tensors_of(captured.program))
    with suppress(_Opaque):
        core = captured.core
        return _fingerprint(captured, core.graph, [x.tensor for x in core.stored.values()])
    return None


def _fingerprint(captured: Captured, graph: Graph, tensors: list[Any]) -> str:
    call = (program := captured.program).module_call_graph[0].signature
    assert call is not None
    facts = [
        list(_nodes(graph)),
        _weights(tensors),
        str(program.graph_signature),
        (call.in_spec, call.out_spec, call.forward_arg_names),
        (program.range_constraints, saved_guards(program)),
        sorted(str(x) for x in captured.decisions if x.is_branch),
        captured.state.harmless and sorted(captured.state.harmless),
        (_shapes(captured.examples), captured.given and _shapes(captured.given.leaves)),
        [{axis: _request(x) for axis, x in axes.items()} for axes in captured.requests or ()],
        (captured.module is None, torch.get_default_dtype()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _nodes(graph: Graph) -> Iterator[object]:
    for node in graph.nodes:
        yield node.op, node.name, _target(node)
        yield map_aggregate((node.args, node.kwargs, node.meta.get("val")), _value)
        # Generated code is numbered as the process makes it.
        trace = re.sub(r"<eval_with_key>\.\d+", "", node.meta.get("stack_trace") or "")
        yield trace, list((node.meta.get("nn_module_stack") or {}).values())


def _target(node: Node) -> object:
    target: Any = node.target
    if node.op == "get_attr":
        if node.graph.owning_module is None:  # it is decomposed, and its example says all
            return target
        with suppress(AttributeError):
            if isinstance(inner := node.graph.owning_module.get_submodule(target), GraphModule):
                return list(_nodes(inner.graph))
    elif node.op in ("placeholder", "output") or target is number:
        return node.name
    elif isinstance(target, HigherOrderOperator):
        return target.name()
    elif isinstance(target, OpOverload):
        return _value(target)
    elif getattr(target, "__module__", None) in _MODULES:
        return target.__module__, target.__qualname__
    raise _Opaque


def _value(value: Any) -> Any:
    if isinstance(value, Node):
        return ["%", value.name]
    if isinstance(value, Graph):
        return list(_nodes(value))
    if isinstance(value, SYMBOLIC):
        return [type(value).__name__, str(value.node.expr)]
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        places = (*value.shape, *value.stride(), value.storage_offset())
        return [value.dtype, value.device, *map(_value, places)]
    if isinstance(value, OpOverload) and value.namespace in _NAMESPACES:
        return [value.name()]
    if isinstance(value, _SHOWN_WHOLE):
        return value
    raise _Opaque


def _tensors_of(program: ExportedProgram) -> list[Any]:
    stored = {**program.state_dict, **program.constants}
    return [stored.get(s.target) for s in program.graph_signature.input_specs if s.target]


def _weights(tensors: list[Any]) -> list[object]:
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu for x in tensors):
        raise _Opaque
    layouts, first_at = list(map(_value, tensors)), dict[int, int]()
    ties = [first_at.setdefault(x.data_ptr(), n) for n, x in enumerate(tensors)]
    try:
        return [layouts, ties, *digests_of(tensors)]
    except TypeError:  # a dtype that NumPy lacks
        raise _Opaque from None


def digests_of(tensors: Iterable[torch.Tensor]) -> list[object]:
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(digest_of, tensors))


def digests_of_examples(captured: Captured) -> list[object]:
    return digests_of(filter(torch.is_tensor, pytree.tree_leaves(as_records(captured.arguments))))


def _shapes(leaves: list[Any] | None) -> object:
    return leaves and [(type(leaf), getattr(leaf, "shape", None)) for leaf in leaves]


def _request(request: Any) -> object:
    return request, *(getattr(request, name, None) for name in ("min", "max", "root"))
