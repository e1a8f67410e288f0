"""One direction of one layer of an LSTM, a GRU or a plain RNN, as a loop over time."""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects import math as ops

from ....dialects.index import Expr
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .elementwise import relu, sigmoid
from .grids import round_to_grid
from .products import dot
from .table import lowers


@lowers("recurrent")
def recurrent(
    b: KernelBuilder,
    input: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    cell: str,
    reverse: bool,
    mask: Tensor | None = None,
    steps: int | None = None,
) -> list[Tensor]:
    """Gives the outputs, as `[time, batch, features]` like the input, and the last state.

    The weights and the biases are for the input and for the state. A third weight projects.
    Where `mask[time, batch]` is false, the state stays as it is. With `steps`, the input of each
    product goes through `round_to_grid`, without what the mask hides.
    """
    length, batch, _ = input.shape
    width, dtype = state[-1].shape[1], b.result.dtype

    def linear(x: Tensor, layer: int, *time: Expr) -> Tensor:
        if steps is not None:
            x = round_to_grid(b, x if mask is None else _masked(x, mask, *time), steps)

        def element(*i: Expr) -> Scalar:
            total = dot(b, x.shape[-1], lambda k: (x[*i[:-1], k], weights[layer][i[-1], k]))
            return total + biases[layer][i[-1]] if layer < len(biases) else total

        return b.map([*x.shape[:-1], weights[layer].shape[0]], element, dtype)

    gates = linear(input, 0)

    def step(round: Expr, outputs: Tensor, hidden: Tensor, *memory: Tensor) -> list[Tensor]:
        time = length - 1 - round if reverse else round
        fed_back = linear(hidden, 1, time)

        def unit(formula: Callable[[Expr, Expr], Scalar]) -> Tensor:
            return b.map([batch, width], formula, dtype)

        def gate(number: int, n: Expr, j: Expr) -> Scalar:
            return gates[time, n, number * width + j] + fed_back[n, number * width + j]

        def lstm_memory(n: Expr, j: Expr) -> Scalar:
            added = sigmoid(gate(0, n, j)) * gate(2, n, j).apply(ops.TanhOp)
            return sigmoid(gate(1, n, j)) * memory[0][n, j] + added

        def gru(n: Expr, j: Expr) -> Scalar:
            recalled = sigmoid(gate(0, n, j)) * fed_back[n, 2 * width + j]
            new = (gates[time, n, 2 * width + j] + recalled).apply(ops.TanhOp)
            return (hidden[n, j] - new) * sigmoid(gate(1, n, j)) + new

        kept = [unit(lstm_memory)] if cell == "lstm" else []
        output = unit(
            {
                "lstm": lambda n, j: sigmoid(gate(3, n, j)) * kept[0][n, j].apply(ops.TanhOp),
                "gru": gru,
                "rnn_tanh": lambda n, j: gate(0, n, j).apply(ops.TanhOp),
                "rnn_relu": lambda n, j: relu(gate(0, n, j)),
            }[cell]
        )
        if len(weights) == 3:
            output = linear(output, 2, time)
        output, *kept = map(partial(_where, mask, time), [output, *kept], [hidden, *memory])
        outputs = b.scatter("distinct", outputs, output.shape, lambda *i: ([time, *i], output[i]))
        return [outputs, output, *kept]

    return b.repeat(length, [b.fill(b.result.shape, 0, dtype), *state], step)


def _masked(x: Tensor, mask: Tensor, *time: Expr) -> Tensor:
    return x.builder.map(x.shape, lambda *i: mask[*time, *i[:-1]].select(x[i], 0))


def _where(mask: Tensor | None, time: Expr, new: Tensor, old: Tensor) -> Tensor:
    if mask is None:
        return new
    return new.builder.map(
        new.shape, lambda n, j: mask[time, n].select(new[n, j], old[n, j]), new.dtype
    )
