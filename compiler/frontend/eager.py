"""What eager PyTorch gives, for `verify`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils import _pytree as pytree

from ...errors import InputError
from ...runtime.arrays import from_torch
from ...runtime.signature import Signature
from .capture import Captured, tracing
from .examples import own_copy
from .observation import run_model, writes_of


def expected_of(
    captured: Captured, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[np.ndarray]:
    """What the `graph.func` should write and return. The model gets copies of the arguments."""
    program, model = captured.program, captured.module
    call, specs = program.call_spec.in_spec, program.graph_signature
    assert call is not None
    # An exported program takes its arguments only in the manner in which the examples came.
    given = pytree.tree_map(own_copy, signature.bind(args, kwargs))
    count, names = call.child(0).num_children, list(signature.parameters)
    args, kwargs = [given[name] for name in names[:count]], {x: given[x] for x in names[count:]}
    own = (spec.arg for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT)
    tensors = (argument.name for argument in own if isinstance(argument, TensorArgument))
    inputs = dict(zip(tensors, signature.leaves(args, kwargs), strict=True))
    try:
        with tracing(), torch.compiler.set_stance("force_eager"):
            eager = captured.given_program.module() if model is None else model
            values = run_model(eager, writes_of(program), args, kwargs, inputs)
    except Exception as error:
        raise InputError(
            f"The model itself fails on these inputs, in PyTorch: {error!r}"
        ) from error
    return [
        from_torch(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        for spec, value in zip(specs.output_specs, values, strict=False)
        if not isinstance(spec.arg, ConstantArgument)
    ]
