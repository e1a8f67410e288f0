"""The operators that `torch.ao.quantization.quantize_dynamic` calls, in a form to trace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from .....errors import CompileError
from ...torch_compat import OPERATOR_TYPES
from .. import recurrent
from .grids import ALL_STEPS
from .prepacked import Matrix, contents_of


def traceable(function: Any) -> Any:
    """What to trace in place of `function`, which is itself unless it is one of `torch.ao`'s."""
    if not isinstance(function, OPERATOR_TYPES):
        return partial(_refuse, f"torch.{function.__name__}") if function in _STATIC else function
    name = str(getattr(function, "overloadpacket", function))
    return _FORMULAS.get(
        name, partial(_refuse, name) if name.startswith("quantized.") else function
    )


def refuse_static_layers(model: torch.nn.Module) -> None:
    """Export would fail at their scales, before any of their operators is seen."""
    for kind in map(type, model.modules()):
        if (kind.__module__, kind.__name__) == ("torch.ao.nn.quantized.modules", "Quantize"):
            _refuse("Quantize")


def _refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise CompileError(
        f"The model uses {what}, a part of torch.ao.quantization that Stepwell does not support.\n"
        "Quantise the float model with quantize_dynamic, or with torchao's quantize_ or "
        'convert_pt2e, or compile it with precision="int8".'
    )


def _steps(matrix: Matrix, reduces_range: bool) -> int | None:
    """Into how many steps a product with this weight cuts its input's range, if it does.

    A reduced range leaves out a bit, so that x86's sums of pairs cannot saturate.
    """
    if matrix.codes.is_floating_point():
        return None
    is_reduced = reduces_range and torch.backends.quantized.engine != "qnnpack"
    return ALL_STEPS // 2 if is_reduced else ALL_STEPS


def _linear(input: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    (matrix,) = contents_of(packed).matrices
    if steps := _steps(matrix, reduce_range):
        input = torch.ops.stepwell.round_to_grid(input, steps)
    return F.linear(input, matrix.dequantised(), matrix.bias)


def _linear_relu(*args: Any, **kwargs: Any) -> Tensor:
    return _linear(*args, **kwargs).relu()


def _embedding(packed: Any, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return F.embedding(indices, contents_of(packed).matrices[0].dequantised())


def _embedding_bag(
    packed: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """PyTorch's operator sums, whatever the mode."""
    if pruned_weights:
        _refuse("an EmbeddingBag with pruned weights")
    return F.embedding_bag(
        indices,
        contents_of(packed).matrices[0].dequantised(),
        offsets,
        mode="sum",
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
    )


def _parameters(matrices: Sequence[Matrix]) -> list[Tensor]:
    """The weights and then the biases of one direction of a recurrent layer."""
    return [*(x.dequantised() for x in matrices), *(x.bias for x in matrices if x.bias is not None)]


def _layers(cell: str, input: Tensor, *args: Any, **_: Any) -> tuple[Tensor, ...]:
    *batch_sizes, state, packed = args[: 2 if isinstance(args[2], bool) else 3]
    layers, options = list(map(contents_of, packed)), args[len(batch_sizes) + 3 :]
    parameters = [x for layer in layers for x in _parameters(layer.matrices)]
    steps = _steps(layers[0].matrices[0], layers[0].reduces_range)
    return recurrent.padded_or_packed(
        cell, input, *batch_sizes, state, parameters, True, *options, steps=steps
    )


def _cell(cell: str, input: Tensor, state: Any, *packed: Any) -> Any:
    matrices = [contents_of(x).matrices[0] for x in packed[:2]]
    parameters, steps = _parameters(matrices), _steps(matrices[0], reduces_range=True)
    first = list(state) if cell == "lstm" else [state]
    _, *last = torch.ops.stepwell.recurrent(
        input[None], first, parameters[:2], parameters[2:], cell, False, None, steps
    )
    return tuple(last) if cell == "lstm" else last[0]


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{f"quantized.linear_dynamic{x}": _linear for x in ("", "_fp16")},
    **{f"quantized.linear_relu_dynamic{x}": _linear_relu for x in ("", "_fp16")},
    **{f"quantized.embedding_{x}": _embedding for x in ("byte", "4bit")},
    **{f"quantized.embedding_bag_{x}": _embedding_bag for x in ("byte", "4bit")},
    **{f"aten.quantized_{x}": partial(_layers, x) for x in ("lstm", "gru")},
    **{f"quantized.quantized_{x}_cell_dynamic": partial(_cell, x) for x in recurrent.CELLS},
}
# These make tensors of dtypes like quint8.
_STATIC = torch.quantize_per_tensor, torch.quantize_per_channel, torch.quantize_per_tensor_dynamic
