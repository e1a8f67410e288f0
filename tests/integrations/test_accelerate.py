"""`stepwell.accelerate` on plain modules."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import Model, assert_equal_to_rounding, assert_matches, randomised
from torch import nn

import stepwell
from stepwell import CompileError, InputError
from stepwell.integrations.acceleration.axes import dynamic_axes


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head, self.predictions = nn.Linear(4, 3), 0

    def forward(self, pictures):
        return self.head(self.features(pictures).mean((2, 3)))

    def predict(self, pictures):
        self.predictions += 1
        return self(pictures).argmax(1).tolist()


@dataclass
class Settings:
    offset: float = 0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.scale, self.settings = nn.Linear(4, 4), 2, Settings()
        self.eval()

    def forward(self, x, negated=False):
        return self.shifted(self.fc(-x if negated else x) * self.scale)

    def shifted(self, x):
        return x + self.settings.offset


def test_any_batch_and_picture_size_run_one_function_and_no_layer_of_pytorch():
    model = randomised(Classifier())
    fast = stepwell.accelerate(model)
    assert type(fast) is Classifier and "forward" not in vars(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert_matches(fast, model, torch.randn(1, 1, 12, 12))
    for shape in [(5, 1, 9, 30), (1, 1, 3, 3), (2, 1, 40, 7)]:
        expected = model.predict(pictures := torch.randn(shape))
        with patch.object(nn.Conv2d, "forward", side_effect=AssertionError):
            assert fast.predict(pictures) == expected
        assert_matches(fast, model, pictures)
    with pytest.raises(InputError, match="height"):
        fast(torch.randn(1, 1, 2, 9))
    assert len(fast.forward.functions) == 1


def test_a_submodule_that_is_called_by_itself_is_compiled_too():
    fast = stepwell.accelerate(model := randomised(Classifier()))
    assert_matches(fast.head, model.head, torch.randn(2, 4))
    assert len(fast.head.forward.functions) == 1


def test_other_arguments_compile_another_variant():
    fast, x = stepwell.accelerate(model := Scaled()), torch.randn(3, 4)
    for negated in (False, True, False, True):
        assert_matches(fast, model, x, negated=negated)
    assert len(fast.forward.functions) == 2


def test_tensors_may_lie_in_containers():
    @dataclass
    class Pair:
        first: torch.Tensor
        rest: dict

    class Nested(nn.Module):
        def forward(self, pair, *more, **named):
            return {"sum": pair.first + pair.rest["x"][0] + more[0] * named["weight"]}

    fast = stepwell.accelerate(model := Nested().eval())
    for count in (3, 5):
        a, b, c, d = torch.randn(4, count)
        assert_matches(fast, model, Pair(a, {"x": [b], "name": "b"}), c, weight=d)
    assert len(fast.forward.functions) == 1


@pytest.mark.parametrize(
    ("function", "shapes", "names", "expected"),
    [
        (torch.cdist, [(4, 8), (4, 8)], "xy", [[(0, 0)], [(0, 1), (1, 1)], [(1, 0)]]),
        (torch.add, [(1, 5), (1, 5)], "xy", [[(0, 0), (1, 0)], [(0, 1), (1, 1)]]),
        (lambda x, _: x, [(3,), (3,)], ["ids", "mask"], [[(0, 0), (1, 0)]]),
        (lambda a: a @ a, [(6, 6)], "a", [[(0, 0), (0, 1)]]),
        (nn.Conv2d(1, 1, 1), [(1, 1, 9, 9)], "x", [[(0, 0)], [(0, 2)], [(0, 3)]]),
        (lambda x: x.view(-1, 2, 32) + x[:, ::2, None], [(3, 64)], "x", []),
    ],
)
def test_which_axes_are_dynamic_together(function, shapes, names, expected):
    def runs(shapes):
        try:
            function(*map(torch.zeros, shapes))
        except RuntimeError:
            return False
        return True

    found = dynamic_axes(list(map(torch.zeros, shapes)), names, runs)
    assert sorted(map(sorted, found.groups)) == expected


def test_a_model_that_takes_no_dynamic_size_compiles_for_each():
    model = Model(lambda m, x: sum(m.fc(row) for row in x), fc=nn.Linear(4, 2))
    fast = stepwell.accelerate(model)
    for count in (3, 4, 3):
        assert_matches(fast, model, torch.randn(count, 4))
    assert len(fast.forward.functions) == 2


def test_a_later_change_to_the_original_is_not_seen():
    model, x = Scaled(), torch.randn(3, 4)
    fast, expected = stepwell.accelerate(model), model(x)
    model.fc.weight.zero_()
    model.settings.offset = 5
    assert_equal_to_rounding(fast(x), expected)


def test_each_change_through_the_copy_is_seen():
    other, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)
    changes = [
        lambda m: m.fc.weight.data.mul_(2),
        lambda m: m.fc.bias.detach().numpy().fill(1),
        lambda m: m.load_state_dict({"fc.bias": torch.arange(4.0)}, strict=False),
        lambda m: setattr(m, "fc", copy.deepcopy(other)),
        lambda m: setattr(m, "scale", 3),
        lambda m: setattr(m.settings, "offset", 1.5),
        lambda m: setattr(m, "shifted", torch.tanh),
    ]
    fast = stepwell.accelerate(model := Scaled())
    for change in [lambda m: None, *changes]:
        change(fast)
        change(model)
        assert_matches(fast, model, x)


def test_changes_to_arrays_closures_and_slots_are_seen():
    @dataclass(slots=True)
    class Factor:
        value: int = 2

    def built():
        offset = torch.ones(3)
        model = Model(lambda m, x: x * m.factor.value * torch.from_numpy(m.table) + offset)
        model.factor, model.table = Factor(), np.ones(3, np.float32)
        return model

    changes = [
        lambda m: m.table.fill(3),
        lambda m: setattr(m.factor, "value", 5),
        lambda m: m.body.__closure__[0].cell_contents.neg_(),
    ]
    model, fast, x = built(), stepwell.accelerate(built()), torch.randn(3)
    for change in [lambda m: None, *changes]:
        change(fast)
        change(model)
        assert_matches(fast, model, x)


def test_a_hook_that_compiled_code_cannot_call_is_refused():
    model, x, seen = Scaled(), torch.randn(3, 4), []
    model.fc.register_forward_hook(lambda *hooked: hooked[2].sin())
    model.register_forward_hook(lambda *hooked: hooked[2] + 1)
    fast = stepwell.accelerate(model)
    fast.register_forward_hook(lambda *hooked: seen.append(hooked[2]))
    assert_matches(fast, model, x)
    assert len(seen) == 1
    fast.fc.register_forward_hook(lambda *hooked: seen.append(hooked[2]))
    with pytest.raises(CompileError, match="hook was added to fc"):
        fast(x)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_computes_anew_is_no_change():
    model, x = nn.utils.weight_norm(nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    fast, functions = stepwell.accelerate(model), set()
    for factor in (2, None, None, 3, None):
        for each in (fast, model) if factor else ():
            each.weight_g.mul_(factor)
        assert_matches(fast, model, x)
        functions.update(fast.forward.functions)
    assert len(functions) == 2


def test_results_that_are_put_into_an_argument_are_there_or_refused():
    def filled(_, features):
        features["x"] = features["x"].sin()
        return features

    features = {"x": (x := torch.randn(3))}
    assert stepwell.accelerate(Model(filled))(features) is features
    assert_equal_to_rounding(features, {"x": x.sin()})
    with pytest.raises(CompileError, match="puts a tensor into the list"):
        stepwell.accelerate(Model(lambda _, items: items.append(-items[0])))([x])


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.last = (torch.ones(4), "name")
        self.eval()

    def forward(self, x, twice=False):
        self.total += x.sum(0) * (1 + twice)
        result, self.last = self.total + self.last[0], (x[0] * 2, "name")
        return result


def test_state_stays_in_the_module_where_all_variants_and_the_user_find_it():
    fast, start = stepwell.accelerate(model := Running()), torch.arange(4.0)
    for n, twice in enumerate([False, True, False, True, False]):
        assert_matches(fast, model, torch.randn(n + 1, 4), twice)
        assert_equal_to_rounding((fast.total, fast.last[0]), (model.total, model.last[0]))
        if n == 2:
            for each in (fast, model):
                each.total.zero_()
                each.last = start, "name"
    assert start.tolist() == [0, 1, 2, 3]
    assert len(fast.forward.functions) == 2


def test_training_and_gradients_are_errors():
    fast, x = stepwell.accelerate(Scaled()), torch.randn(3, 4)
    with torch.enable_grad():
        with pytest.raises(InputError, match="computes no gradients"):
            fast(fast(x).relu_()).sum().backward()
        with pytest.raises(InputError, match="requires a gradient"):
            fast(x.clone().requires_grad_())
        assert not fast.requires_grad_(False)(x).requires_grad
    with pytest.raises(InputError, match="training mode"):
        fast.train()(x)
    with torch.inference_mode():
        assert fast.eval()(x).shape == (3, 4)


def test_threads_share_one_compilation_and_copies_find_it_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "1G")
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    fast, inputs = stepwell.accelerate(model := Scaled()), [torch.randn(n, 4) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(fast), inputs))
    assert_equal_to_rounding(results, list(map(model, inputs)))
    assert len(fast.forward.functions) == 1
    with patch("stepwell.compiler.driver.build", side_effect=AssertionError):
        for other in (
            pickle.loads(pickle.dumps(fast)),
            copy.deepcopy(fast),
            stepwell.accelerate(fast),
        ):
            assert_matches(other, model, torch.randn(20, 4))
            assert other.forward.module is other


def test_the_first_call_leaves_the_generator_alone():
    fast, x = stepwell.accelerate(Scaled()), torch.randn(3, 4)
    before = torch.get_rng_state()
    fast(x)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_accelerated_model_can_be_compiled_and_be_part_of_another():
    outer, x = nn.Sequential(stepwell.accelerate(model := Scaled())).eval(), torch.randn(3, 4)
    assert_matches(stepwell.compile(outer, x), model, x)
    assert_matches(stepwell.accelerate(outer), model, x)


def test_autocast_is_followed():
    fast, x = stepwell.accelerate(model := Scaled()), torch.randn(3, 4)
    assert_matches(fast, model, x)
    with torch.autocast("cpu"):
        assert_matches(fast, model, x)


def test_what_cannot_compile_is_an_error():
    fast = stepwell.accelerate(Model(lambda _, x: x if x.sum() > 0 else -x))
    with pytest.raises(CompileError, match="cannot branch"):
        fast(torch.ones(3))
    for wrong in (torch.relu, lambda x: x, "gpt2", Scaled, torch.jit.script(nn.ReLU())):
        with pytest.raises(CompileError, match="Cannot accelerate"):
            stepwell.accelerate(wrong)
    for option in ({"precision": "fp8"}, {"threads": 0}, {"target": "z80"}):
        with pytest.raises(CompileError, match=str(*option.values())):
            stepwell.accelerate(Scaled(), **option)
