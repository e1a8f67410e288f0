"""LSTM, GRU and RNN, as one `recurrent` op for each layer and direction.

PyTorch's decompositions unroll them, which fixes the length and makes the graph grow with it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import packed
from .quantised.grids import round_to_grid
from .table import LIBRARY, aten, decomposes

CELLS = "lstm", "gru", "rnn_tanh", "rnn_relu"

LIBRARY.define(
    "recurrent(Tensor input, Tensor[] state, Tensor[] weights, Tensor[] biases, str cell, "
    "bool reverse, Tensor? mask=None, int? steps=None) -> Tensor[]"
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
    steps: int | None = None,
) -> list[Tensor]:
    """The `recurrent` kernel for eager PyTorch, for the comparison with the model and `verify`."""
    if mask is not None or steps is not None:
        outputs = input.new_empty(len(input), *state[0].shape)
        mask = torch.ones(input.shape[:2], dtype=torch.bool) if mask is None else mask
        if steps is not None:
            input = round_to_grid(input.where(mask[..., None], 0), steps)
        for time in range(len(input))[:: -1 if reverse else 1]:
            if steps is None:
                _, *new = _in_pytorch(input[time, None], state, weights, biases, cell, False)
            else:
                rounded = round_to_grid(state[0].where(mask[time, :, None], 0), steps)
                new = _next_state(
                    cell, state, *map(F.linear, (input[time], rounded), weights, biases)
                )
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


def _next_state(cell: str, state: list[Tensor], given: Tensor, fed_back: Tensor) -> list[Tensor]:
    """One step of a cell, from its products with the input and with the state."""
    if cell == "lstm":
        add, keep, new, show = (given + fed_back).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + add.sigmoid() * new.tanh()
        return [show.sigmoid() * memory.tanh(), memory]
    if cell == "gru":
        recall, keep, _ = (given + fed_back).sigmoid().chunk(3, -1)
        new = (given.chunk(3, -1)[2] + recall * fed_back.chunk(3, -1)[2]).tanh()
        return [(state[0] - new) * keep + new]
    return [getattr(torch, cell.removeprefix("rnn_"))(given + fed_back)]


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
    steps: int | None = None,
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
                steps,
            )
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for cell in CELLS:
    decomposes(f"{cell}.input")(partial(_layers, cell))


def padded_or_packed(cell: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if isinstance(args[3], bool):
        return _layers(cell, *args, **kwargs)
    data, batch_sizes, *rest = args
    batch = (rest[0][0] if cell == "lstm" else rest[0]).shape[1]
    aten._assert_async.msg(batch_sizes[:1] == batch, "the state is for another number of sequences")
    is_there = packed.mask_of(batch_sizes, batch)
    outputs, *last = _layers(
        cell, packed.unpack(data, is_there), *rest, batch_first=False, mask=is_there, **kwargs
    )
    return outputs.flatten(0, 1)[
        torch.nonzero_static(is_there.flatten(), size=data.shape[0])[:, 0]
    ], *last


# For the trace, in which export would run the unrolled form already, to find the results' shapes.
LAYERS = {getattr(torch, cell): partial(padded_or_packed, cell) for cell in CELLS}
