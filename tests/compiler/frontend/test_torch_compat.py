"""What Stepwell takes from PyTorch's private parts still is there, and means what it did."""

import ast
import gc
import logging
import runpy
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

import stepwell
from stepwell.compiler.frontend import torch_compat as compat
from stepwell.compiler.frontend.decompositions.table import decomposes, overloads
from stepwell.compiler.frontend.fx.calls import fake_mode_of
from stepwell.compiler.frontend.fx.layouts import layout_of

ROOT, aten = Path(stepwell.__file__).parent, torch.ops.aten
# Those of Python's named tuples, of xDSL and of llvmlite.
NOT_OF_PYTORCH = {
    *("_fields", "_getframe", "_get_dump", "_rand", "_current_line", "_ssa_values"),
    *("_resume_from", "_current_token", "_dispose", "_cfn", "_lock"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_module_uses_a_private_name_or_patches():
    files = [x for part in ("compiler", "runtime") for x in (ROOT / part).rglob("*.py")]
    trees = {x: list(ast.walk(ast.parse(x.read_text()))) for x in files if x.stem != "torch_compat"}
    nodes = [node for tree in trees.values() for node in tree]
    ours = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    ours |= {x.attr for x in nodes if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store}
    ours |= {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
    for file, tree in trees.items():
        for node in tree:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names]
                for parts in (name.split(".") for name in names):
                    assert parts[0] != "torch" or not any(map(is_private, parts)), file
                    assert "mock" not in parts, file
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                is_operator = ast.unparse(node.value).endswith("aten")  # an ATen name is its own
                assert is_operator or node.attr in ours | NOT_OF_PYTORCH, (file, node.attr)


def test_an_older_pytorch_gets_one_clear_error():
    with (
        patch.object(torch, "__version__", "2.12.1+cpu"),
        pytest.raises(stepwell.CompileError, match=r"needs PyTorch 2.13 or newer, but 2.12.1"),
    ):
        runpy.run_path(compat.__file__, {"__package__": compat.__package__}, compat.__name__)


def test_an_operator_that_this_version_lacks_disables_only_itself():
    assert overloads(["no_such_operator", "add.no_such_overload", "add.Tensor"]) == [
        aten.add.Tensor
    ]
    assert decomposes("no_such_operator.default")(len) is len


def test_the_hooks_of_a_module():
    module = nn.ReLU()
    handles = module.register_forward_pre_hook(print), module.register_forward_hook(len)
    assert compat.forward_hooks(module) == {handles[0].id: print, handles[1].id: len}
    assert [len(vars(module)[table]) for table in compat.HOOK_TABLES] == [1, 1]


def test_operators():
    assert compat.schema_of(aten.add_.Tensor).is_mutable and compat.schema_of(len) is None
    assert compat.is_composite(aten.linear.default) and not compat.is_composite(aten.mm.default)
    assert {aten.silu.default, aten.addmv.default} <= compat.core_decompositions(
        [aten.addmv]
    ).keys()
    assert compat.body_of_custom_operator(aten.mm.default) is None

    @torch.library.custom_op("compat::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert compat.body_of_custom_operator(torch.ops.compat.twice.default)(torch.ones(())) == 2


class Calls(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_the_dispatcher():
    x = torch.ones(2, 2)
    with Calls() as calls:
        with compat.without_modes():
            x.exp()
        with compat.composites_kept_whole():
            aten.linear(x, x)
    assert calls.seen == [aten.linear.default]
    (new,), returned = compat.new_values(aten.add_.Tensor, ((x, 1), {}), [x])
    assert (x.sum(), new.sum(), returned is x) == (4, 8, True)
    assert not compat.is_transformed()
    assert torch.vmap(lambda row: row * compat.is_transformed())(x).all()


def test_tensors_and_modules():
    class Marked(torch.Tensor):
        pass

    x, layer = torch.ones(4), nn.BatchNorm1d(2)
    assert compat.memory_id(x[1:]) == compat.memory_id(x) != compat.memory_id(x.clone())
    assert compat.version_of(x) < compat.version_of(x.add_(1))
    assert type(compat.as_instance(Marked, x)) is Marked
    assert compat.has_own_dispatch(compat.FakeTensor) and not compat.has_own_dispatch(Marked)
    assert all(name in vars(layer) for name in compat.MODULE_TABLES)
    assert ["weight" in x for x in compat.tensor_tables(layer)] == [True, False]
    before = compat.take_over_calls(relu := nn.ReLU(), lambda x: "taken")
    assert (relu(x), before(-x).sum()) == ("taken", 0)
    with nn.modules.module.register_module_forward_hook(print):
        assert print in compat.global_forward_hooks()
    with nn.modules.module.register_module_buffer_registration_hook(print):
        assert print in compat.buffer_registration_hooks().values()


def exported(body, size=None):
    module = nn.Module()
    module.forward = lambda x: body(x)
    shapes = [{0: size or torch.export.Dim.DYNAMIC}]
    return torch.export.export(module, (torch.ones(8, 3),), dynamic_shapes=shapes)


def test_fake_tensors_and_sizes():
    program = exported(lambda x: x.t()[1:] if x.shape[0] % 2 == 0 else x)
    x, *_, view = (node.meta["val"] for node in program.graph.nodes if node.op != "output")
    for base in (x, None):
        made = compat.fake_view(view, base, x.numel())
        assert layout_of(made) == layout_of(view) == layout_of(compat.fake_alias(view))
        assert (compat.memory_id(made) == compat.memory_id(x)) == (base is x)
    assert compat.is_size_of_an_input(x.shape[0].node.expr)
    assert not compat.is_size_of_an_input(
        fake_mode_of(program).shape_env.create_unbacked_symint().node.expr
    )
    assert any("% 2" in guard for guard in compat.saved_guards(program))
    assert isinstance(torch.export.Dim("n") + 1, compat.DerivedDim)
    assert compat.map_dynamic_shapes(lambda _, a, b: a + b, [1], [2]) == [3]
    with pytest.raises(Exception) as raised:
        exported(lambda x: x * len(x), torch.export.Dim("n"))
    assert compat.is_constraint_violation(raised.value)


def test_nested_transforms_and_autocast_show_in_the_trace():
    def body(x):
        with torch.autocast("cpu"):
            assert len(compat.recorded_autocast_blocks()) == 1
        return torch.vmap(torch.exp)(x)

    changes = [compat.nesting_change(node.target) for node in exported(body).graph.nodes]
    assert [change for change in changes if change] == [1, -1]


def trace(body=lambda x: x * 2):
    return exported(body)


def size():
    return next(iter(trace().graph.nodes)).meta["val"].shape[0]


def fake():
    return next(iter(trace().graph.nodes)).meta["val"]


def packed_layer():
    nn.LSTM(2, 2).check_forward_args(
        torch.ones(3, 2), (torch.ones(1, 9, 2),) * 2, torch.tensor([3])
    )


# For each patch that takes a function, something that calls it.
HOOKS = {
    "calls_recorded_by": (lambda as_usual, *_: as_usual(), trace),
    "stack_traces_from": (lambda: "", trace),
    "nodes_observed": (lambda node: None, trace),
    "questions_observed": (lambda *_: None, lambda: statically_known_true(size() > 1)),
    "layout_tests_replaced": (lambda *_: True, lambda: torch._prims_common.is_contiguous(fake())),
    "sizes_rounded_by": (lambda *_: 0, lambda: round(size())),
    "comparisons_answered_by": (lambda result, _: result, lambda: size() > 1),
    "fake_subclasses_made_by": (lambda *_: None, lambda: fake().as_subclass(torch.Tensor)),
    "seeding_replaced": (lambda: None, lambda: torch.manual_seed(0)),
}


def in_another_thread(function):
    """What it returns, or the class of its error."""
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(function)
        return type(job.exception()) if job.exception() else job.result()


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_is_called_in_its_own_thread_and_while_it_lasts(name):
    hook, use = Mock(side_effect=HOOKS[name][0]), HOOKS[name][1]
    with getattr(compat, name)(hook):
        in_another_thread(use)
        assert not hook.called
        use()
    count = hook.call_count
    in_another_thread(use)
    assert hook.call_count == count > 0


def refined():
    sizes = ShapeEnv()
    a, b = (sizes.create_unbacked_symint().node.expr for _ in range(2))
    sizes.var_to_range |= dict.fromkeys((a, b), compat.ValueRanges(2, 100))
    sizes._refine_ranges(sympy.Le(a + b, 10))
    return sizes.var_to_range[a].upper


def selected():
    with compat.FakeTensorMode(shape_env=ShapeEnv()):
        return torch.ones(3).masked_select(torch.ones(3, dtype=torch.bool)).ndim


def convolution_is_plain():
    x, weight = torch.ones(32, 8, 9, 9), torch.ones(8, 8, 3, 3)
    steps = dict.fromkeys(("stride", "dilation"), (1, 1))
    margins = dict.fromkeys(("padding", "output_padding"), (0, 0))
    chosen = torch._C._select_conv_backend(
        x, weight, bias=None, transposed=False, groups=1, **steps, **margins
    )
    return chosen.name == "Slow2d"


def warned():
    try:
        return warnings.warn("loud", stacklevel=1)
    except UserWarning:
        return "raised"


def kept_sources():
    before = set(torch.fx.graph_module._loader.eval_cache)
    torch.fx.symbolic_trace(lambda x: x + 1)
    gc.collect()
    return bool(set(torch.fx.graph_module._loader.eval_cache) - before)


def logged():
    record = logging.makeLogRecord({"levelno": logging.ERROR})
    return bool(logging.getLogger("torch._subclasses.fake_tensor").filter(record))


def compiles():
    return torch.compile(lambda x: torch.compiler.is_compiling(), backend="eager")(torch.ones(1))


# For each other patch, something that it changes, with the result before and under it.
CHANGES = {
    "ranges": (compat.ranges_refined_one_by_one, refined, 8, 100),
    "fake kernel": (
        lambda: compat.fake_kernel_replaced(aten.masked_select.default, lambda x, _: x.sum()),
        *(selected, 1, 0),
    ),
    "convolution": (compat.convolution_libraries_ignored, convolution_is_plain, False, True),
    "packed": (compat.packed_batches_uncounted, packed_layer, RuntimeError, None),
    "dynamo": (lambda: compat.dynamo_switched(is_on=False), compiles, True, False),
    "sources": (compat.sources_die_with_their_code, kept_sources, True, False),
    "failures": (compat.failing_quietly, logged, True, False),
    "warnings": (compat.warnings_ignored, warned, "raised", None),
}


@pytest.mark.filterwarnings("error:loud")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_in_its_own_thread_and_while_it_lasts(name):
    change, use, usual, changed = CHANGES[name]
    with change():
        assert (in_another_thread(use), use()) == (usual, changed)
    assert in_another_thread(use) == usual


def test_other_threads_call_modules_while_one_is_traced():
    layer, seen = nn.Linear(3, 3), []

    def body(x):
        seen.append(in_another_thread(lambda: type(layer(torch.ones(3)))))
        return x

    with compat.other_threads_untraced():
        exported(body)
    assert seen == [torch.Tensor]
