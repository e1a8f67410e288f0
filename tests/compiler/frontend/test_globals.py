"""A trace has its own globals and class attributes, and they mean what the model's own do."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import singledispatch
from itertools import repeat
from textwrap import dedent, indent
from typing import ClassVar

import pytest
import torch
import transformers
from support import Model, assert_matches, check
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrizations import weight_norm
from torch.utils import _pytree as pytree

import stepwell
from stepwell import CompileError
from stepwell.compiler.frontend.state.bytecode import names_in

r = torch.randn
MASKS, TABLE, CALLS, GAIN = {}, None, 0, 1


@pytest.fixture(autouse=True)
def fresh_globals():
    MASKS.clear()
    Tables.by_size.clear()
    Tables.last = None
    globals().update(TABLE=None, CALLS=0, GAIN=1)


def triangle(n):
    return torch.ones(n, n).tril()


def from_a_dict(n):
    if n not in MASKS:
        MASKS[n] = triangle(n)
    return MASKS[n]


def from_a_variable(n):
    global TABLE
    if TABLE is None:
        TABLE = triangle(8)
    return TABLE[:n, :n]


class Tables:
    by_size: ClassVar = {}
    last = None

    @classmethod
    def from_a_class_dict(cls, n):
        return cls.by_size.setdefault(n, triangle(n))

    @staticmethod
    def from_a_class_variable(n):
        if Tables.last is None:
            Tables.last = triangle(8)
        return Tables.last[:n, :n]


@pytest.fixture
def served_meanwhile(monkeypatch):
    """Compiles a model, and has another thread call it as soon as each trace has ended."""

    def compile_and_serve(model, x, **options):
        # The compiler cannot look into an iterator, and so takes none of this for the model's code.
        results, export, calls = [], torch.export.export, map(model, repeat(x))

        def export_and_serve(*args, **kwargs):
            try:
                return export(*args, **kwargs)
            finally:
                with ThreadPoolExecutor() as server:
                    results.append(server.submit(next, calls).result())

        monkeypatch.setattr(torch.export, "export", export_and_serve)
        compiled = stepwell.compile(model, x, cache=False, **options)
        assert {type(result) for result in results} == {torch.Tensor}
        return compiled, results

    return compile_and_serve


@pytest.fixture
def importing(tmp_path, monkeypatch):
    """Writes some modules into a folder, and imports the last."""
    names = []

    def write_and_import(folder, **sources):
        (tmp_path / folder).mkdir()
        for name, source in sources.items():
            (tmp_path / folder / f"{name}.py").write_text(dedent(source))
        names.extend(sources)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return __import__(names[-1])

    yield write_and_import
    for name in names:
        del sys.modules[name]


class FromADict(nn.Module):
    def forward(self, x):
        return from_a_dict(len(x)) @ x


class FromAVariable(nn.Module):
    def forward(self, x):
        return from_a_variable(x.shape[0]) @ x


class FromAClassDict(nn.Module):
    def forward(self, x):
        return Tables.from_a_class_dict(len(x)) @ x


class FromAClassVariable(nn.Module):
    def forward(self, x):
        return Tables.from_a_class_variable(len(x)) @ x


@pytest.mark.parametrize("kind", [FromADict, FromAVariable, FromAClassDict, FromAClassVariable])
def test_another_thread_gets_no_table_from_a_trace(kind, served_meanwhile):
    x = r(4)
    compiled, results = served_meanwhile(kind().eval(), x)
    for result in (*results, compiled(x)):
        torch.testing.assert_close(result, x.cumsum(0))


def test_a_table_in_a_global_serves_dynamic_sizes(served_meanwhile):
    sizes = ({0: torch.export.Dim("length", max=7)},)
    compiled, _ = served_meanwhile(model := FromAVariable().eval(), r(4), dynamic_shapes=sizes)
    for length in (1, 3, 7):
        assert_matches(compiled, model, r(length))


@pytest.mark.parametrize(
    "memo",
    [
        "if 4 not in MASKS: MASKS[4] = triangle()\nmask = MASKS[4]",
        "mask = self.masks.setdefault(4, triangle())",
        "global MASK\nmask = MASK = triangle() if MASK is None else MASK",
    ],
)
def test_an_installed_library_keeps_no_table_from_a_trace(memo, served_meanwhile, importing):
    source = f"""\
import torch
MASKS, MASK, triangle = {{}}, None, lambda: torch.ones(4, 4).tril()
class Layer(torch.nn.Module):
    masks = {{}}
    def forward(self, x):
{indent(memo, " " * 8)}
        return mask @ x
"""
    layer = importing("site-packages", layers=source).Layer()
    compiled, results = served_meanwhile(nn.Sequential(layer).eval(), x := r(4))
    for result in (*results, compiled(x)):
        torch.testing.assert_close(result, x.cumsum(0))


def test_the_calls_of_another_thread_stay_counted(served_meanwhile):
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            global CALLS
            CALLS += 1
            type(self).calls += 1
            return x * 2

    _, results = served_meanwhile(Counted().eval(), r(3))
    assert len(results) == CALLS == Counted.calls


class Registering(nn.Module):
    """A class like this is known by its identity, and is not copied."""

    def __init_subclass__(cls):
        super().__init_subclass__()


@pytest.mark.parametrize("base", [nn.Module, Registering])
def test_a_table_that_a_call_adds_to_its_class_does_not_stay(base):
    class Lazy(base):
        def forward(self, x):
            if not hasattr(Lazy, "table"):
                Lazy.table = triangle(4)
            return Lazy.table @ x

    compiled = stepwell.compile(model := Lazy().eval(), r(4))
    assert not hasattr(Lazy, "table")
    assert_matches(compiled, model, r(4))


@pytest.mark.parametrize("base", [nn.Module, Registering])
def test_state_that_a_call_adds_to_its_class_is_refused(base):
    class Summing(base):
        def forward(self, x):
            Summing.total = getattr(Summing, "total", 0) + x
            return Summing.total * 2

    with pytest.raises(CompileError, match=r"changes Summing\.total"):
        stepwell.compile(Summing().eval(), r(4))
    assert not hasattr(Summing, "total")


def set_gain(*_):
    global GAIN
    GAIN = 3


@pytest.mark.parametrize("base", [nn.Module, Registering])
def test_a_method_reads_the_global_that_a_hook_sets(base):
    class Reading(base):
        def forward(self, x):
            return x * GAIN

    (model := Reading().eval()).register_forward_pre_hook(set_gain)
    compiled = stepwell.compile(model, x := r(3))
    assert GAIN == 1
    torch.testing.assert_close(compiled(x), x * 3)


@pytest.mark.parametrize("base", [nn.Module, Registering])
def test_a_hook_reads_the_variables_that_a_method_sets(base):
    shift = 0

    class Setting(base):
        def forward(self, x):
            nonlocal shift
            shift = 5
            set_gain()
            return x

    (model := Setting().eval()).register_forward_hook(lambda _, inputs, y: y * GAIN + shift)
    compiled = stepwell.compile(model, x := r(3))
    assert (GAIN, shift) == (1, 0)
    torch.testing.assert_close(compiled(x), x * 3 + 5)


class Setting(nn.Module):
    def forward(self, x):
        set_gain()
        return x + 1


def test_a_global_hook_reads_the_global_that_a_method_sets():
    with register_module_forward_hook(lambda _, inputs, y: y * GAIN if type(_) is Setting else y):
        compiled = stepwell.compile(Setting().eval(), x := r(3))
    torch.testing.assert_close(compiled(x), (x + 1) * 3)


class Gains(dict):
    def __missing__(self, key):
        return GAIN


def test_a_method_that_no_name_leads_to_reads_the_global_that_another_sets():
    model = Model(lambda m, x: m.first(x) * m.gains["any"], first=Setting())
    model.gains = Gains()
    compiled = stepwell.compile(model, x := r(3))
    torch.testing.assert_close(compiled(x), (x + 1) * 3)


def test_the_store_of_a_global_hook_is_left_alone():
    seen = []
    with register_module_forward_hook(lambda _, inputs, y: seen.append(y)):
        stepwell.compile(nn.Linear(3, 3).eval(), r(3))
    assert not seen


def test_an_object_that_is_not_copied_keeps_its_class():
    class Layer(nn.Module):
        def forward(self, x):
            return from_a_dict(3) @ x

    class Closing:
        def __del__(self):
            pass

    class Asking(nn.Module):
        def forward(self, x):
            y = self.resource.layer(x)
            return y if isinstance(self.resource.layer, Layer) else -y

    model = Asking().eval()
    model.resource = Closing()
    model.resource.layer = Layer()
    check(model, r(3))


@torch.library.custom_op("test_globals::amplify", mutates_args=())
def amplify(x: torch.Tensor) -> torch.Tensor:
    return x * GAIN


amplify.register_fake(torch.empty_like)


def test_a_custom_operator_is_not_compiled_with_a_stale_global():
    with pytest.raises(CompileError, match="is not the model"):
        stepwell.compile(Model(lambda m, x: amplify(m.first(x)), first=Setting()), r(3))


@torch.library.custom_op("test_globals::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return from_a_dict(len(x)) @ x


running_sum.register_fake(torch.empty_like)


def test_a_custom_operator_keeps_no_table_from_a_trace():
    check(Model(lambda m, x: running_sum(x)), r(3))
    assert type(MASKS[3]) is torch.Tensor


@pytest.mark.parametrize(
    "access",
    [
        "import gains; gains.GAIN = 3",
        "settings.GAIN = 3",
        "setattr(settings, 'GAIN', 3)",
        "sys.modules['gains'].GAIN = 3",
    ],
)
def test_a_module_is_one_however_it_is_reached(access, importing):
    source = f"""
        import sys, torch, gains as settings
        from gains import amplified

        class Net(torch.nn.Module):
            def forward(self, x):
                {access}
                return amplified(x)
    """
    net = importing("project", gains="GAIN = 1\ndef amplified(x): return x * GAIN", net=source)
    compiled = stepwell.compile(net.Net().eval(), x := r(3))
    assert net.settings.GAIN == 1
    torch.testing.assert_close(compiled(x), x * 3)


@dataclass(frozen=True)
class Size:
    n: int


class Base(nn.Linear, ABC):
    @abstractmethod
    def mask(self): ...

    def forward(self, x):
        return super().forward(self.mask() @ x)


class Derived(Base):
    @property
    def size(self):
        return Size(self.in_features)

    def mask(self):
        return MASKS.setdefault(self.size, triangle(self.size.n))

    def forward(self, x):
        return super().forward(x) * sign_of(self)


@singledispatch
def sign_of(layer):
    return 1


@sign_of.register
def _(layer: Base):
    return -1


def test_a_copied_class_behaves_as_the_original(served_meanwhile):
    model = weight_norm(Derived(4, 3)).eval()
    compiled, _ = served_meanwhile(model, r(4))
    assert sign_of.dispatch(type(model)) is sign_of.registry[Base]
    assert_matches(compiled, model, r(4))


def test_a_branch_on_data_reads_the_globals_of_the_trace():
    class Branching(nn.Module):
        def forward(self, x):
            set_gain()
            return torch.cond(x.sum() > 0, amplified, lambda x: x - GAIN, (from_a_dict(3) @ x,))

    compiled = stepwell.compile(model := Branching().eval(), r(3))
    for x in (torch.rand(3), -torch.rand(3)):
        assert_matches(compiled, model, x)


def amplified(x):
    return x * GAIN


def test_a_library_still_finds_the_classes_that_it_was_told_of():
    class Recorded(transformers.PreTrainedModel):
        _can_record_outputs: ClassVar = {"hidden_states": FromADict}

        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = FromADict()

        @transformers.utils.output_capturing.capture_outputs
        def forward(self, x, **kwargs):
            return transformers.modeling_outputs.BaseModelOutput(self.layer(x))

    model, x = Recorded().eval(), r(4)
    compiled = stepwell.compile(model, x, {"output_hidden_states": True})
    assert len(compiled(x, output_hidden_states=True).hidden_states) == 2


REGISTRIES = {
    "virtual subclass": (Sequence.register, lambda x: isinstance(x, Sequence)),
    "pytree": (
        lambda kind: pytree.register_pytree_node(kind, lambda _: ([], None), lambda *_: None),
        lambda x: not pytree.tree_leaves(x),
    ),
}


@pytest.mark.parametrize("registry", REGISTRIES)
def test_a_registered_class_stays_registered(registry):
    class Settings:
        pass

    register, is_registered = REGISTRIES[registry]
    register(Settings)
    model = Model(lambda m, x: m.table(x) * (1 if is_registered(m.settings) else -1))
    model.table, model.settings = FromADict().eval(), Settings()
    check(model, r(3))


def test_a_lazy_registry_is_not_read():
    class Lazy(dict):
        def items(self):
            raise AssertionError("it would import every model")

    model = Model(lambda m, x: x * len(m.registry))
    model.registry = Lazy(first="a name")
    check(model, r(3))


def test_a_long_chain_of_functions_is_copied():
    scope = {"__name__": "chain", "MASKS": {}}
    for n in range(600):
        exec(f"def f{n}(x, on=False): return f{n + 1}(x) if on else x + len(MASKS)", scope)
    check(Model(lambda m, x: scope["f0"](x)), r(3))


def test_a_rewritten_assert_does_not_lead_into_pytest():
    def body(x):
        assert x.shape == torch.Size([3])

    assert "torch" in (names := names_in(body.__code__).globals)
    assert not any("pytest" in name for name in names)
