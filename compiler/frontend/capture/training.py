"""Refuses a model left in training mode, which would be random or would learn."""

import torch
from torch.export import ExportedProgram

from ....errors import CompileError
from ..fx.calls import graph_modules, named_arguments
from ..fx.locations import list_places, source_of
from ..torch_compat import BatchNorm, Dropout, OpOverload

_MOST_LISTED = 5


def refuse_training_modules(model: torch.nn.Module) -> None:
    _refuse(
        [
            f"{type(module).__name__} {path}".strip()
            for path, module in model.named_modules()
            if module.training
            and (isinstance(module, BatchNorm) or (isinstance(module, Dropout) and module.p > 0))
        ]
    )


def refuse_training_ops(program: ExportedProgram) -> None:
    """Refuses a graph that has dropout or batch norm in training mode.

    Functional calls, and programs that come already exported, show the mode only in the graph.
    """
    found: list[str] = []
    for node in (node for module in graph_modules(program) for node in module.graph.nodes):
        if not isinstance(node.target, OpOverload):
            continue
        name, arguments = str(node.target.overloadpacket), named_arguments(node)
        drops = "dropout" in name and arguments.get("train") is not False and arguments.get("p")
        learns = (
            "batch_norm" in name and arguments.get("training") and arguments.get("running_mean")
        )
        if drops or learns or arguments.get("dropout_p"):
            found.append(f"{name} at {source_of(node)}")
    _refuse(found)


def _refuse(parts: list[str]) -> None:
    if parts:
        raise CompileError(
            f"The model is in training mode: {list_places(parts, _MOST_LISTED)}.\n"
            "Stepwell compiles inference. Call model.eval() first, or pass training=False."
        )
