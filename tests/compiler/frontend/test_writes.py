"""Models that write: to their own intermediates, to their inputs and to their buffers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    HALVES,
    Model,
    assert_equal_to_rounding,
    assert_stages_parse_back,
    check_effects,
    count_kernels,
)
from torch import nn

import stepwell
from stepwell import CompileError, InputError
from stepwell.compiler.pipeline import PIPELINE

r = torch.randn
OPTIONAL = [step.run.name for step in PIPELINE if step.optional]


def copy_then_write_the_source(x, y):
    x[:] = y[:]
    y.mul_(3)
    return y + 1


def write_through_an_alias(x, y):
    z = x.exp()
    before = z.clone()
    torch.ops.aten.alias(z)[1].zero_()
    return before, z


def write_through_views(x, y):
    x[-1] = 2
    x[:, 1::2] += y[0, :2]
    x.t()[0].neg_()
    x.diagonal(1).mul_(y[0, :3])
    y.view(-1)[3:9].copy_(x[0, 0])
    y.unbind()[1].add_(1)
    y.split(2, 1)[1].clamp_(0)
    return x[1:], y.sum()


def write_at_indices(x, y):
    index = y.sum(0).gt(0).long() * 2 - 1
    x[index] = y[0]
    x[y > 0] = -1
    x[:, y[0] < 0] = 7
    x.index_add_(1, index + 1, y)
    y.index_copy_(0, index[:1] + 1, x[:1])
    y.scatter_(1, index[None] + 1, 5.0).scatter_add_(0, index[None] + 1, x)
    return x.masked_fill_(y > 1, 0) * 2


def transpose_in_place(x, y):
    x.copy_(x.t().clone())
    y.copy_(y @ y)


def write_what_is_also_returned(x, y):
    z = F.silu(y, inplace=True) + 1
    x.copy_(z)
    return z, x, y


def write_a_broadcast_of_another_dtype(x, y):
    x.copy_(y[0].double().long())
    y.fill_(1)


def write_into_an_argument(x, y):
    torch.add(y, 1, out=x)


FUNCTIONS = [
    copy_then_write_the_source,
    write_through_an_alias,
    write_through_views,
    write_at_indices,
    transpose_in_place,
    write_what_is_also_returned,
    write_a_broadcast_of_another_dtype,
    write_into_an_argument,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("disable", [[], OPTIONAL], ids=["on", "off"])
def test_writes_to_inputs(function, disable):
    assert_stages_parse_back(check_effects(function, r(4, 4), r(4, 4), disable=disable))


@pytest.mark.parametrize("dtype", [*HALVES, torch.int32])
def test_writes_in_other_dtypes(dtype):
    check_effects(write_through_views, *((r(4, 4) * 9).to(dtype) for _ in "xy"))


RETURN_THEIR_INPUT = {
    "dropout": lambda x: F.dropout(x, training=False),
    "dropout-of-nothing": lambda x: F.dropout(x, 0.0),
    "dropout-of-channels": lambda x: F.dropout1d(x, training=False),
    "alpha-dropout": lambda x: F.feature_alpha_dropout(F.alpha_dropout(x)),
    "casts": lambda x: torch.as_tensor(x.float().to("cpu").type_as(x).to(x).cpu()),
    "layouts": lambda x: x.contiguous().reshape(-1).flatten().ravel().view_as(x),
    "others": lambda x: torch.atleast_2d(+x.real.conj().resolve_conj()).broadcast_to(4, 4).mT,
}


@pytest.mark.parametrize("name", RETURN_THEIR_INPUT)
def test_a_write_through_an_operator_that_returns_its_input(name):
    def model(x, y):
        z = y.exp()
        return RETURN_THEIR_INPUT[name](x).relu_() + RETURN_THEIR_INPUT[name](z).neg_(), z

    check_effects(model, r(4, 4), r(4, 4), calls=1)


def add_in_place(m, x):
    return m.total.add_(x) * 2


def assign_and_return_the_old_value(m, x):
    old, m.total = m.total, m.total + x
    return old, old[1:]


def assign_in_a_submodule(m, x):
    m.inner.count = m.inner.count + 1
    return x * m.inner.count


def remember_the_input(m, x):
    change, m.total = x - m.total, x
    return change


def swap(m, x):
    m.total, m.other = m.other, m.total
    return m.total * x + m.other


def shift_a_window(m, x):
    m.total[1:] = m.total[:-1].clone()
    m.total[0] = x.sum()
    return m.total.clone()


def write_at_a_counter(m, x):
    m.other.index_copy_(0, m.inner.count[None], x[:1])
    m.inner.count += 1
    return m.other * 1


def update_a_parameter(m, x):
    before = m.norm(m.fc(x[None]))
    m.fc.weight.mul_(0.5)
    m.norm.running_mean.add_(x)
    return before, m.norm(m.fc(x[None]))


def stateful(body):
    inner, layers = (
        Model(None, count=torch.tensor(0)),
        {"fc": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)},
    )
    return Model(body, total=r(4), other=r(4), inner=inner, **layers).requires_grad_(False)


@pytest.mark.parametrize(
    "body",
    [
        add_in_place,
        assign_and_return_the_old_value,
        assign_in_a_submodule,
        remember_the_input,
        swap,
        shift_a_window,
        write_at_a_counter,
        update_a_parameter,
    ],
)
def test_state_carries_over(body):
    assert_stages_parse_back(check_effects(stateful(body), r(4)))


def test_state_with_dynamic_sizes_and_from_an_exported_program():
    model = stateful(lambda m, x: m.total.add_(x.mul_(2).sum(0)) + x)
    reference, shapes = copy.deepcopy(model), [({0: torch.export.Dim("batch")},)]
    functions = [
        check_effects(model, r(3, 4), calls=0, dynamic_shapes=shapes),
        stepwell.compile(torch.export.export(model, (r(3, 4),), dynamic_shapes=shapes)),
    ]
    for batch in (1, 5, 2):
        x = r(batch, 4)
        expected = reference(doubled := x.clone())
        for function in functions:
            torch.testing.assert_close((function(ours := x.clone()), ours), (expected, doubled))


def test_calls_from_several_threads_take_turns():
    compiled = stepwell.compile(Model(add_in_place, total=torch.zeros(50_000)), torch.ones(1))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, [torch.ones(1)] * 200))
    assert sorted(result.unique().item() for result in results) == list(range(2, 402, 2))


def test_a_value_goes_straight_to_its_target_where_it_can():
    assert count_kernels(check_effects(lambda x, y: x.copy_(y.exp()) is None, r(9), r(9))) == 1


def test_a_call_that_fails_writes_nothing():
    def body(m, x, index):
        x.fill_(1)
        m.total.add_(1)
        return m.total[index]

    compiled, x = (
        stepwell.compile(Model(body, total=torch.zeros(4)), (r(4), torch.tensor([0]))),
        torch.zeros(4),
    )
    with pytest.raises(InputError, match="out of range"):
        compiled(x, torch.tensor([4]))
    assert not x.any()
    assert compiled(x, torch.tensor([3])).item() == 1


@pytest.fixture(scope="module")
def add():
    return stepwell.compile(lambda x, y: x.add_(y).sum(), (r(3, 3), r(3, 3)))


def test_a_written_input_may_have_gaps_or_be_an_array(add):
    whole = torch.zeros(3, 6)
    add(whole[:, ::2].t(), torch.eye(3))
    add(whole[:, 1::2].numpy(), whole[:, ::2].numpy())
    assert whole.tolist() == torch.eye(3).repeat_interleave(2, 1).tolist()


def test_autograd_notices_the_write(add):
    x = r(3, 3)
    loss = (r(3, 3, requires_grad=True) * x).sum()
    add(x, r(3, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert add(torch.ones(3, 3), torch.ones(3, 3)) == 18


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (lambda x: (x, x), "shares memory with y"),
        (lambda x: (x, x.t()), "shares memory with y"),
        (lambda x: (x, x._neg_view()), "shares memory with y"),
        (lambda x: (x[:1].expand(3, 3), r(3, 3)), "it is expanded"),
        (lambda x: (x._neg_view(), r(3, 3)), "negated view"),
        (lambda x: (np.broadcast_to(x.numpy(), (3, 3)), r(3, 3)), "read-only"),
    ],
)
def test_inputs_that_cannot_be_written(add, arguments, expected):
    x = torch.ones(3, 3)
    with pytest.raises(InputError, match=expected):
        add(*arguments(x))
    assert x.eq(1).all()


def assigning(name, value):
    def body(m, x):
        setattr(m, name, value(getattr(m, name), x))
        return getattr(m, name).sum() + x

    model = Model(body, buffer=r(4))
    model.plain = r(4)
    return model


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("plain", lambda old, x: torch.cat([old, x])),
        ("buffer", lambda old, x: torch.cat([old, x])),
        ("buffer", lambda old, x: old.sum()),
        ("buffer", lambda old, x: old + x.double()),
    ],
)
def test_an_assignment_that_would_be_lost_is_refused(name, value):
    with pytest.raises(CompileError, match=f"changes {name}, and a later call"):
        stepwell.compile(assigning(name, value), r(4))


@pytest.mark.parametrize("name", ["plain", "buffer"])
@pytest.mark.parametrize(
    "value", [lambda old, x: old.to(x.device).double(), lambda old, x: x[:2] * 2]
)
def test_an_assignment_that_no_later_call_can_tell_is_dropped(name, value):
    assert "graph.write" not in check_effects(assigning(name, value), r(4)).stages["import"]


def test_an_assignment_to_data_is_refused():
    def body(m, x):
        m.total.data = m.total + x
        return m.total * 1

    with pytest.raises(CompileError, match=r"assigns to total\.data"):
        stepwell.compile(Model(body, total=r(4)), r(4))


def test_an_assignment_to_the_data_of_an_input_is_refused():
    with pytest.raises(CompileError, match="data of an input"):
        stepwell.compile(lambda x: (setattr(x, "data", x + 1), x * 1)[1], r(4))


@pytest.mark.parametrize("body", [add_in_place, assign_and_return_the_old_value])
def test_a_function_keeps_the_state_of_a_module_that_it_names(body):
    model, x = stateful(body), r(4)
    compiled = stepwell.compile(lambda x: model(x), x)
    torch.testing.assert_close(
        [compiled(x) for _ in range(3)], [copy.deepcopy(model(x)) for _ in range(3)]
    )


def test_a_function_keeps_the_state_of_a_module_in_a_list():
    hidden, x = [stateful(assign_and_return_the_old_value)], r(4)
    total = hidden[0].total
    compiled = stepwell.compile(lambda x: hidden[0](x), x)
    assert hidden[0].total is total
    torch.testing.assert_close([compiled(x) for _ in "abc"], [hidden[0](x) for _ in "abc"])


def test_a_written_buffer_may_not_be_read_under_another_name():
    model = Model(lambda m, x: m.total.add_(x).sum() + m.window, total=r(4))
    model.window = model.total[:2]
    with pytest.raises(CompileError, match="shares memory with another"):
        stepwell.compile(model, r(4))


@pytest.mark.parametrize("source", [torch.ones(1), torch.arange(3), torch.rand(2, 3).double()])
def test_a_copy_into_a_buffer_broadcasts_and_converts(source):
    model = Model(lambda m, x: (m.total * 2, m.total.copy_(x)), total=torch.randn(2, 3))
    check_effects(model, source)


@pytest.mark.parametrize(("size", "step"), [(3, 3), (4, 4), (1, 2), (2, 3)])
def test_a_write_through_unfold_keeps_what_is_in_no_window(size, step):
    check_effects(lambda x: x.unfold(1, size, step)[1:].neg_().sum(), torch.randn(2, 6))


@pytest.mark.parametrize(
    ("name", "view"),
    [("unfold", lambda x: x.unfold(1, 3, 1)), ("expand", lambda x: x[0].expand(2, 6))],
)
def test_a_write_to_one_element_from_two_places_is_refused(name, view):
    with pytest.raises(stepwell.CompileError, match=f"through `{name}`.*, at test_writes"):
        stepwell.compile(
            lambda x: view(x).masked_fill_(view(x).cumsum(0) > 0, 1), torch.randn(2, 6)
        )


@pytest.mark.parametrize(
    "expanded",
    [
        lambda x: x.expand(1, 2, 3).float().contiguous(),
        lambda x: x.expand(4, 2, 3).unbind()[1].reshape(-1),
        lambda x: torch.broadcast_tensors(x, x[None] + 1)[0],
    ],
)
def test_a_write_through_expand_is_exact(expanded):
    """As `old + (new - old)`, it would give NaN for 1 here."""
    check_effects(lambda x: expanded(x)[0].fill_(1) * 2, torch.full((2, 3), torch.inf))


def test_a_write_through_an_expand_to_the_same_shape_is_exact():
    def model(x):
        return x.expand(-1, 3).expand_as(x).broadcast_to(x.shape)[0].fill_(1) * 2

    check_effects(model, torch.full((2, 3), torch.inf), dynamic_shapes=[{0: "n"}])


def test_a_copy_of_an_expanded_tensor_may_be_written():
    def model(x, whole):
        wide = x.expand(4, -1, -1)
        copies = wide.contiguous(), wide.reshape(-1), wide.double(), wide.clone()
        return [copy.fill_(1) for copy in copies], whole.expand(4, -1)[2].add_(3)

    check_effects(model, torch.full((2, 3), torch.inf), torch.arange(3))


def test_an_operator_with_nothing_to_do_keeps_the_old_value():
    def model(m, x, index):
        same = torch.nn.functional.interpolate(x, x.shape[2:], mode="bilinear", antialias=True)
        unfilled = x.index_fill(1, index[:0], 1)
        x.add_(1)
        return same, unfilled, m.empty.index_fill_(1, index, 1)

    check_effects(Model(model, empty=torch.zeros(0, 2)), r(1, 2, 3, 3), torch.tensor([1]))


@pytest.mark.parametrize("target", ["input", "buffer"])
def test_a_size_at_which_a_copy_becomes_a_view_has_its_own_graph(target):
    def model(m, x):
        written = x if target == "input" else m.table[:, : x.shape[1]]
        return written.t().reshape(-1).add_(1) * x.sum()

    shapes = [({1: torch.export.Dim("n", max=8)},)]
    reference = Model(model, table=r(2, 9))
    compiled = stepwell.compile(reference, r(2, 3), None, shapes)
    for x in (r(2, n) for n in (3, 1, 3, 1)):
        ours = x.clone()
        assert_equal_to_rounding((compiled(ours), ours), (reference(x), x))
