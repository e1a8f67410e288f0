"""LSTM, GRU and RNN, as one `recurrent` op for each layer and direction.

PyTorch's decompositions unroll them, which fixes the length and makes the graph grow with it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .table import LIBRARY, decomposes

_CELLS = {getattr(torch, cell): cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

LIBRARY.define(
    "recurrent(Tensor input, Tensor[] state, Tensor[] weights, Tensor[] biases, str cell, "
    "bool reverse) -> Tensor[]"
)


@torch.library.register_fake("stepwell::recurrent", lib=LIBRARY)
def _shapes(input: Tensor, state: list[Tensor], *_: Any) -> list[Tensor]:
    shapes = (input.shape[0], *state[0].shape), *(part.shape for part in state)
    return [input.new_empty(shape) for shape in shapes]


@torch.library.impl(LIBRARY, "recurrent", "CPU")
def _in_pytorch(
    input: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor],
    cell: str,
    reverse: bool,
) -> list[Tensor]:
    """For the comparison with the model, and for `verify`."""
    first, parameters = [part[None] for part in state], [*weights[:2], *biases, *weights[2:]]
    outputs, *last = getattr(torch, cell)(
        input.flip(0) if reverse else input,
        first if cell == "lstm" else first[0],
        parameters,
        bool(biases),
        1,
        0,
        False,
        False,
        False,
    )
    return [outputs.flip(0) if reverse else outputs, *(part[0] for part in last)]


def _layers(
    cell: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    first, directions = hx if cell == "lstm" else [hx], 1 + bidirectional
    each, lasts = len(params) // (num_layers * directions), []
    x = input.transpose(0, 1) if batch_first else input
    for layer in range(num_layers):
        x = torch.dropout(x, dropout, train) if layer and train and dropout else x
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own, after_biases = params[n * each : (n + 1) * each], 2 + 2 * has_biases
            output, *last = torch.ops.stepwell.recurrent(
                x,
                [part[n] for part in first],
                [*own[:2], *own[after_biases:]],
                own[2:after_biases],
                cell,
                n % directions == 1,
            )
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for cell in _CELLS.values():
    decomposes(f"{cell}.input")(partial(_layers, cell))


class _LayersAsLoops(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and len(args) == 9 and isinstance(args[3], bool):  # else it is packed
            return _layers(_CELLS[func], *args)
        return func(*args, **(kwargs or {}))


def layers_as_loops(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """While tracing: export runs the unrolled form already, to find the results' shapes."""
    has_layers = any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    return _LayersAsLoops() if has_layers else nullcontext()
