"""Imports each intermediate complex tensor, as in a spectrogram, as two real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ....dialects.aten.call import map_leaves
from ....dialects.tensor import TensorType, shape_of, type_of
from ..fx.calls import DTYPES, Unsupported, name_of, named_arguments
from ..torch_compat import pytree
from .builder import GraphBuilder
from .counts import find_result_size
from .numbers import Numbers
from .operators import append_operator, used_arguments

# These treat the two parts alike, in the parameters below.
_LINEAR = [
    "add",
    "sub",
    "neg",
    "sum",
    "mean",
    "cumsum",
    "where",
    "_to_copy",
    "copy",
    "clone",
    "alias",
    "view",
    "permute",
    "expand",
    "squeeze",
    "unsqueeze",
    "select",
    "slice",
    "diagonal",
    "split_with_sizes",
    "flip",
    "repeat",
    "cat",
    "constant_pad_nd",
    "slice_scatter",
    "index",
    "index_select",
    "index_put",
    "gather",
    "unfold",
    "full",
    "full_like",
    "scalar_tensor",
    "empty",
    "empty_permuted",
]
_DATA = {"input", "other", "src", "tensors", "values", "value", "fill_value", "s"}


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any


def touches_complex(node: Node) -> bool:
    examples = pytree.tree_leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


def import_complex(
    g: GraphBuilder, numbers: Numbers, node: Node, read: Callable[[Any], Any]
) -> Any:
    name = name_of(node).removeprefix("aten.")
    if not name_of(node).startswith("aten.") or not (
        name in _LINEAR or name.startswith("_fft") or name in vars(_Formulas)
    ):
        raise Unsupported("complex numbers")
    select = named_arguments if name in vars(_Formulas) else used_arguments
    arguments = {key: read(value) for key, value in select(node).items()}
    example = node.meta["val"]
    examples = example if isinstance(example, list | tuple) else [example]
    find_result_size(g, numbers, name_of(node), _part(g, arguments, "real"), example)
    types = [
        TensorType.of(
            DTYPES[x.dtype.to_real()] if x.is_complex() else numbers.type(x).dtype,
            map(numbers.integer, x.shape),
        )
        for x in examples
    ]
    if name in vars(_Formulas):
        return getattr(_Formulas(g, types[0]), name)(**arguments)
    if name.startswith("_fft"):
        if isinstance(input := arguments["input"], Complex):
            arguments["input"] = input.real, input.imag
        results = append_operator(g, node, arguments, types * (1 + examples[0].is_complex()))
        return Complex(*results) if len(results) == 2 else results[0]

    real, imag = (append_operator(g, node, _part(g, arguments, p), types) for p in ("real", "imag"))
    if not examples[0].is_complex():
        if examples[0].dtype is torch.bool:
            raise Unsupported("complex numbers")
        return real[0]
    return list(map(Complex, real, imag)) if examples is example else Complex(real[0], imag[0])


def _part(g: GraphBuilder, arguments: dict[str, Any], part: str) -> dict[str, Any]:
    def of(value: Any) -> Any:
        if not isinstance(value, SSAValue):
            return getattr(value, part, value if part == "real" else 0)
        shape = shape_of(value)
        return (
            value
            if part == "real"
            else g.call("full", type_of(value).dtype, shape, size=shape, fill_value=0)
        )

    return {key: map_leaves(x, of) if key in _DATA else x for key, x in arguments.items()}


@dataclass(frozen=True)
class _Formulas:
    """The operators that mix real and imaginary parts. `type` is that of one part of the result."""

    g: GraphBuilder
    type: TensorType

    def _call(self, name: str, input: Any, other: Any = None) -> SSAValue:
        second = {} if other is None else {"mat2" if name.endswith("mm") else "other": other}
        return self.g.call(name, self.type.dtype, self.type.shape, input=input, **second)

    def _spread(self, part: SSAValue) -> SSAValue:
        return self.g.call(
            "expand", self.type.dtype, self.type.shape, input=part, size=self.type.shape
        )

    def _product(self, name: str, x: Any, y: Any) -> Complex:
        if not isinstance(x, Complex | complex):
            return Complex(self._call(name, x, y.real), self._call(name, x, y.imag))
        if not isinstance(y, Complex | complex):
            return Complex(self._call(name, x.real, y), self._call(name, x.imag, y))
        by_real, by_imag = self._product(name, x, y.real), self._product(name, x, y.imag)
        real = self._call("sub", by_real.real, by_imag.imag)
        return Complex(real, self._call("add", by_real.imag, by_imag.real))

    def mul(self, input: Any, other: Any) -> Complex:
        return self._product("mul", input, other)

    def mm(self, input: Complex, mat2: Complex) -> Complex:
        return self._product("mm", input, mat2)

    def bmm(self, input: Complex, mat2: Complex) -> Complex:
        return self._product("bmm", input, mat2)

    def div(self, input: Any, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return self._product("div", input, other)
        size = self.abs(other)  # its square could overflow
        direction = self._conj(self._product("div", other, size))
        return self._product("div", self.mul(input, direction), size)

    def abs(self, input: Any) -> SSAValue:
        return self._call("hypot", input.real, input.imag)

    def angle(self, input: Complex) -> SSAValue:
        return self._call("atan2", input.imag, input.real)

    def _conj(self, input: Complex) -> Complex:
        return Complex(input.real, self._call("neg", input.imag))

    conj_physical = _conj_physical = _conj

    def exp(self, input: Complex) -> Complex:
        return self.polar(self._call("exp", input.real), input.imag)

    def polar(self, abs: SSAValue, angle: SSAValue) -> Complex:
        return self.mul(abs, Complex(self._call("cos", angle), self._call("sin", angle)))

    def complex(self, real: SSAValue, imag: SSAValue) -> Complex:
        return Complex(self._spread(real), self._spread(imag))

    def view_as_complex(self, input: SSAValue) -> Complex:
        dtype, shape = self.type.dtype, self.type.shape
        return Complex(
            *(self.g.call("select", dtype, shape, input=input, dim=-1, index=n) for n in (0, 1))
        )

    def view_as_real(self, input: Complex) -> SSAValue:
        parts = [self.g.reshape(x, [*shape_of(x), 1]) for x in (input.real, input.imag)]
        return self.g.call("cat", self.type.dtype, self.type.shape, tensors=parts, dim=-1)
