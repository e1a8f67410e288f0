"""The frontend's steps, in order."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.graph import SizesAttr
from ...lowering.compilation import Compilation
from ...runtime.signature import Signature
from .capture import capture
from .importer import import_graph
from .interface import Interface
from .size_one import drop_needless_guards, extend_ranges
from .sizes import Sizes
from .trial import Trial


def import_model(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    compilation: Compilation,
) -> tuple[ModuleOp, Signature]:
    captured = capture(model, args, kwargs, dynamic_shapes)
    interface = Interface(captured)
    sizes = Sizes(captured, interface.inputs)
    function, guards = import_graph(captured.program, interface.inputs, sizes, compilation.weights)
    trial = Trial(captured, interface.inputs, sizes)
    compilation.remarks += extend_ranges(trial)
    drop_needless_guards(trial, guards)
    function.sizes = SizesAttr(tuple(sizes.ranges.values()))
    return ModuleOp([function]), interface.signature(function, sizes)
