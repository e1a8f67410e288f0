"""Runs the model in PyTorch, and leaves it as it was."""

import copy
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from ...errors import InputError
from ...runtime.arrays import from_torch
from ...runtime.signature import Signature
from .capture import Captured, tracing
from .examples import own_copy
from .exporting import unchanged
from .stored import STATE_WRITES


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
            values = run_model(eager, program, args, kwargs, inputs)
    except Exception as error:
        raise InputError(
            f"The model itself fails on these inputs, in PyTorch: {error!r}"
        ) from error
    return [
        from_torch(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        for spec, value in zip(specs.output_specs, values, strict=True)
        if not isinstance(spec.arg, ConstantArgument)
    ]


def run_model(
    model: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any, inputs: dict[str, Any]
) -> list[Any]:
    """What the graph should give: the last value of all that is written, and then the results."""
    specs = program.graph_signature.output_specs
    writes = [(s.kind, s.target or "") for s in specs if s.kind is not OutputKind.USER_OUTPUT]
    with unchanged(model):
        for path, module in model.named_modules():  # the model writes to copies, which are dropped
            for key, buffer in module._buffers.items():
                module._buffers[key] = None if buffer is None else buffer.clone()
            for key, parameter in module._parameters.items():
                if (OutputKind.PARAMETER_MUTATION, f"{path}.{key}".lstrip(".")) in writes:
                    module._parameters[key] = copy.deepcopy(parameter)
        results = pytree.tree_leaves(model(*args, **kwargs))
        written = [
            attrgetter(name)(model) if kind in STATE_WRITES else inputs[name]
            for kind, name in writes
        ]
    return written + results
