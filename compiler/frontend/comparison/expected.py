"""Computes the reference results for `verify` in eager PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, OutputKind
from xdsl.ir import BlockArgument

from ....dialects.graph import FuncOp, StateOp
from ....errors import InputError
from ....runtime.call.arrays import from_torch
from ....runtime.call.signature import Signature
from ..capture.examples import own_copy
from ..capture.records import as_instances, as_records
from ..entry import Imported
from ..state.slots import slots_of
from ..torch_compat import pytree
from .eager import running_eagerly


def expected_of(
    imported: Imported, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[np.ndarray]:
    """What the `graph.func` should write and return. The model gets copies of the arguments."""
    captured = imported.captured
    call, specs = captured.program.call_spec.in_spec, captured.program.graph_signature
    assert call is not None
    # An exported program takes its arguments only in the manner in which the examples came.
    given = as_instances(pytree.tree_map(own_copy, as_records(signature.bind(args, kwargs))))
    count, names = call.child(0).num_children, list(signature.parameters)
    args, kwargs = [given[name] for name in names[:count]], {x: given[x] for x in names[count:]}
    inputs = signature.leaves(args, kwargs)
    try:
        with running_eagerly(captured) as model:
            results = pytree.tree_leaves(as_records(model(*args, **kwargs)))
    except Exception as error:
        raise InputError(
            f"The model itself fails on these inputs, in PyTorch: {error!r}"
        ) from error

    def last_value(target: Any) -> Any:
        if isinstance(target, BlockArgument):
            return inputs[target.index]
        assert isinstance(target.owner, StateOp)
        if (path := captured.state.buffers.get(name := target.owner.key.data)) is not None:
            return slots_of(model)[path].value
        owner, _, attribute = name.rpartition(".")
        return getattr(model.get_submodule(owner), attribute)

    written = [last_value(write.target) for write in FuncOp.of(imported.module).writes]
    returned = [spec for spec in specs.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    pairs = zip(returned, results, strict=False)
    values = [*written, *(x for spec, x in pairs if not isinstance(spec.arg, ConstantArgument))]
    return [from_torch(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in values]
