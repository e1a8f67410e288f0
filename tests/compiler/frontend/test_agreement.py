"""Where export does not record what the model does."""

import math
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, check, check_effects
from torch import nn

import stepwell
from stepwell import CompileError, InputError

r = torch.randn
CONSTANTS = 2, 3, 4, 6, 7, 13, -2, -3, -8


@pytest.mark.parametrize("digits", [-1, -2, 0, None])
def test_a_dynamic_size_is_rounded_as_in_python(digits):
    def function(x):
        return x * round(x.shape[0], digits)

    compiled = stepwell.compile(function, r(14), None, [{0: "n"}])
    for n in (1, 5, 6, 15, 25, 27, 50, 150):
        assert_matches(compiled, function, r(n))


def size_formula(d, depth):
    if not depth:
        return d.choice(["n", "n", "m", "(n - 9)"])
    a, b, k = size_formula(d, depth - 1), size_formula(d, d.randrange(depth)), d.choice(CONSTANTS)
    with_sizes = f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"min({a}, {b})", f"{a} // m", f"{a} % m"
    rounded = (f"{how}({a} / {k})" for how in ("math.ceil", "math.floor", "math.trunc", "round"))
    with_constants = (f"{a} {operator} {k}" for operator in ("//", "%", "&", "|", "*"))
    others = f"{a} >> 1", f"{a} << 2", f"abs({a})", f"max({a}, {k})", f"round({a}, -1)"
    return f"({d.choice([*with_sizes, *rounded, *with_constants, *others])})"


@pytest.mark.parametrize("seed", range(3))
def test_arithmetic_on_sizes_is_pythons(seed):
    d = random.Random(seed)
    formulas = [size_formula(d, 1 + n % 2) for n in range(20)]

    def function(x):
        names = {"math": math, "n": x.shape[0], "m": x.shape[1]}
        return [x[0, 0] + eval(formula, names) for formula in formulas]

    compiled = stepwell.compile(function, torch.zeros(14, 5), None, [{0: "n", 1: "m"}])
    served = 0
    for x in (torch.zeros(n, m) for n in range(1, 41) for m in (1, 2, 7)):
        with suppress(InputError):  # to simplify `n // 6 / 6`, export assumes that n % 6 is not 0
            pairs = zip(formulas, compiled(x), function(x), strict=True)
            assert [formula for formula, ours, theirs in pairs if ours != theirs] == [], x.shape
            served += 1
    assert served >= 100


@pytest.mark.parametrize(
    "noise",
    [
        lambda: torch.from_numpy(np.random.randn(4)).float(),
        lambda: 1e-9 * random.random(),
        lambda: np.random.default_rng().normal(),
    ],
)
def test_noise_from_outside_pytorch_is_refused(noise):
    with pytest.raises(CompileError, match="andom numbers"):
        stepwell.compile(lambda x: x + noise(), torch.zeros(4))


def test_noise_that_is_seeded_in_each_call_is_a_constant():
    check(lambda x: x + np.random.default_rng(0).normal(), r(4))


def test_a_custom_operator_runs_its_kernel_for_the_cpu():
    @torch.library.custom_op("test_agreement::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    shift.register_fake(torch.empty_like)
    shift.register_kernel("cpu")(lambda x: x + 2)
    check(lambda x: shift(x), r(3, 8))


@pytest.mark.parametrize("example", [r(3), torch.zeros(3)], ids=["random", "zeros"])
@pytest.mark.parametrize("finish", [torch.abs, torch.argmax])
def test_a_graph_that_is_not_the_model_is_an_error(example, finish):
    def function(x):
        return finish(x * (-2 if torch.compiler.is_exporting() else 3))

    with pytest.raises(CompileError, match=r"is not the model: .* a result differs"):
        stepwell.compile(function, example)


def test_a_path_for_small_sizes_that_hides_from_export_is_an_error():
    def function(x):
        return -x if not torch.compiler.is_compiling() and x.shape[0] == 1 else x * 1

    with pytest.raises(CompileError, match="at the smallest sizes a result differs"):
        stepwell.compile(function, r(3), None, [{0: "n"}])


def test_rounding_is_no_disagreement():
    """The variance of the sum is rounding noise, and the norm makes that as large as the result."""

    def function(x):
        same = torch.addcmul(x, x, x, value=0.3) - x - 0.3 * x * x
        return F.layer_norm(same + torch.lerp(x, x * 3, 0.7) - 2.4 * x, [64], eps=1e-20)

    assert stepwell.compile(function, x := r(64))(x).shape == (64,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_what_an_empty_tensor_holds_is_no_disagreement(dtype):
    def function(x):
        leftover = x.new_empty(4, dtype=dtype)
        return leftover if torch.compiler.is_exporting() else leftover.fill_(7), x + 1

    leftover, result = stepwell.compile(function, x := r(4))(x)
    assert leftover.dtype == dtype and torch.equal(result, x + 1)


def test_a_model_that_fits_in_memory_only_when_it_is_fused_still_compiles():
    compiled = stepwell.compile(lambda x: (x[:, None] - x).abs().sum(1), r(1 << 20))
    assert "no room for tensors of 4,398,046,511,104 bytes" in str(compiled.remarks[0])


def test_an_example_on_which_the_model_fails_still_compiles():
    compiled = stepwell.compile(torch.linalg.cholesky, torch.zeros(2, 2))
    assert "was not compared" in str(compiled.remarks[0])
    assert_matches(compiled, torch.linalg.cholesky, torch.eye(2) * 4)


@pytest.mark.parametrize(
    "layer", [nn.Linear(4, 2), nn.Conv1d(3, 2, 1), nn.LayerNorm(4), nn.GRU(4, 2), nn.PReLU()]
)
def test_a_float64_example_for_a_float32_model(layer):
    with pytest.raises(CompileError, match=r"float64|[Dd]ouble"):
        stepwell.compile(layer, np.random.rand(3, 4))


def centre(crop):
    pixels = crop.reshape(-1, 3)
    pixels -= 0.5
    return pixels.mean(0)


def write_after_a_reshape(crop):
    doubled = crop * 2
    flat = doubled.contiguous()
    doubled += 1
    return flat


@pytest.mark.parametrize("function", [centre, write_after_a_reshape])
def test_a_write_to_what_eager_would_copy_never_reaches_the_caller(function, tmp_path):
    image = torch.rand(8, 8, 3)
    before, crop = image.clone(), image[2:6, 2:6].transpose(0, 1)
    compiled = check_effects(function, crop.contiguous())
    with pytest.raises(InputError, match=r"Pass crop.contiguous\(\)"):
        compiled(crop)
    compiled.save(tmp_path / "f.stepwell")
    with pytest.raises(InputError, match=r"Pass crop.contiguous\(\)"):
        stepwell.load(tmp_path / "f.stepwell")(crop)
    assert torch.equal(image, before)
    batch = r(2, 4, 4, 3)
    torch.testing.assert_close(compiled(batch.clone()[1]), function(batch[1]))


def test_a_write_that_cannot_tell_a_view_from_a_copy_takes_any_strides():
    def function(x):
        return (x * 2).reshape(-1).relu_()

    assert_matches(check(function, r(3, 4)), function, r(4, 3).t())


class Doubled(torch.Tensor):
    """Weights that are stored at half their size."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].as_subclass(torch.Tensor) * 2, *args[2:])
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    pass


def with_weights(kind):
    layer = nn.Linear(4, 3)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(kind))
    return layer


@pytest.mark.parametrize("kind", [Doubled, Tagged])
def test_the_torch_function_of_a_weight_is_followed(kind):
    model, x = with_weights(kind), r(2, 4)
    torch.testing.assert_close(stepwell.compile(model, x)(x), model(x).as_subclass(torch.Tensor))


def switching(layer, breaks):
    def function(x):
        torch.set_autocast_enabled("cpu", True)
        y = layer(x)
        if breaks:
            torch._dynamo.graph_break()
        z = layer(x * 2)
        torch.set_autocast_enabled("cpu", False)
        with torch.autocast("cpu"):
            return y, z, layer(x), y.float() + 1

    return function


@torch.no_grad()
@pytest.mark.parametrize("way", ["compile", "backend", "backend with a break"])
def test_autocast_that_is_switched_by_a_call(way):
    model, x = switching(nn.Linear(4, 3), "break" in way), r(2, 4)
    torch.compiler.reset()
    compiled = (
        stepwell.compile(model, x) if way == "compile" else torch.compile(model, backend="stepwell")
    )
    assert_matches(compiled, model, x)
    assert not torch.is_autocast_enabled("cpu")


class Shifted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + 1 if func is torch.sin else result


@torch.no_grad()
def test_the_torch_function_of_an_input_is_followed_or_refused():
    x = r(4).as_subclass(Shifted)
    with pytest.raises(CompileError, match="an input's own __torch_function__"):
        stepwell.compile(torch.sin, x)
    with pytest.raises(InputError, match="is a Shifted"):
        stepwell.compile(torch.sin, r(4))(x)
    torch.compiler.reset()
    sine = torch.compile(lambda x: torch.sin(x), backend="stepwell")
    for compiled, function in [(stepwell.compile(torch.cos, x), torch.cos), (sine, torch.sin)]:
        torch.testing.assert_close(compiled(x), function(x).as_subclass(torch.Tensor))
