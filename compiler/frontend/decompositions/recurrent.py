"""LSTM, GRU and RNN, as one `recurrent` op for each layer and direction.

PyTorch's decompositions unroll them, which fixes the length and makes the graph grow with it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import packed
from .table import LIBRARY, aten, decomposes

_CELLS = {getattr(torch, cell): cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

LIBRARY.define(
    "recurrent(Tensor input, Tensor[] state, Tensor[] weights, Tensor[] biases, str cell, "
    "bool reverse, Tensor? mask=None) -> Tensor[]"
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
    mask: Tensor | None = None,
) -> list[Tensor]:
    """The `recurrent` kernel for eager PyTorch, for the comparison with the model and `verify`."""
    if mask is not None:
        outputs = input.new_empty(len(input), *state[0].shape)
        for time in range(len(input))[:: -1 if reverse else 1]:
            _, *new = _in_pytorch(input[time, None], state, weights, biases, cell, False)
            state = [
                torch.where(mask[time, :, None], *pair) for pair in zip(new, state, strict=True)
            ]
            outputs[time] = state[0]
        return [outputs, *state]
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
    mask: Tensor | None = None,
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
                mask,
            )
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for cell in _CELLS.values():
    decomposes(f"{cell}.input")(partial(_layers, cell))


def _padded_or_packed(cell: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if isinstance(args[3], bool):
        return _layers(cell, *args, **kwargs)
    data, batch_sizes, *rest = args
    batch = (rest[0][0] if cell == "lstm" else rest[0]).shape[1]
    aten._assert_async.msg(batch_sizes[:1] == batch, "the state is for another number of sequences")
    is_there = packed.mask_of(batch_sizes, batch)
    outputs, *last = _layers(
        cell, packed.unpack(data, is_there), *rest, batch_first=False, mask=is_there
    )
    return outputs.flatten(0, 1)[
        torch.nonzero_static(is_there.flatten(), size=data.shape[0])[:, 0]
    ], *last


# For the trace, in which export would run the unrolled form already, to find the results' shapes.
LAYERS = {function: partial(_padded_or_packed, cell) for function, cell in _CELLS.items()}
