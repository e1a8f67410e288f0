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
from .size_one import admit_size_one, drop_needless_guards
from .sizes import Sizes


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
    compilation.remarks += admit_size_one(captured, interface.inputs, sizes)
    drop_needless_guards(captured, interface.inputs, sizes, guards)
    function.sizes = SizesAttr(tuple(sizes.ranges.values()))
    return ModuleOp([function]), interface.signature(function, sizes)
