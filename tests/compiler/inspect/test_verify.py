import copy
import gc
import weakref

import pytest
import torch
from small_models import BATCH, FC, HEAD, RELU, SOFTMAX, net
from support import Model, check, randomised
from torch import nn
from wrong_passes import Edit, replacing, spoil
from xdsl.dialects import arith, math

import stepwell
from stepwell.compiler.inspect.reference import bodies, scalars
from stepwell.dialects.index import Expr
from stepwell.dialects.kernel.allocation import Allocation, AllocationAttr
from stepwell.lowering.to_llvm.instructions import RULES
from stepwell.passes import aten


def verdict(**options):
    model, x = net()
    return stepwell.compile(model, x, dynamic_shapes=BATCH, **options).verify(torch.randn(11, 24))


def test_a_right_compilation_agrees_at_every_stage():
    model, x = net()
    compiled = check(model, x, dynamic_shapes=BATCH)
    result = compiled.verify(x=torch.randn(1, 24).numpy())
    assert result and result.ok and result.stage is None
    assert list(result.errors) == [name for name in compiled.stages if name != "llvm"]
    assert 0 < max(result.errors.values()) < 1e-5


def test_a_wrong_pass_is_named_with_its_op_and_its_line():
    result = verdict(
        passes=[replacing("aten.relu", lambda op: aten.abs(op.result.type, input=op.input), 1)]
    )
    assert not result
    assert (result.stage, list(result.errors)) == ("edit", ["import", "edit"])
    assert "= aten.abs %norm_3 : f32[batch, 24]" in result.op
    assert result.source == f"{RELU} (in blocks.1)"
    assert all(text in str(result) for text in (result.op, result.source, "edit is the first"))


def scale_weight(op, compilation):
    compilation.weights[op.key.data] = compilation.weights[op.key.data] * 1.1


def overlap(op, _):
    op.allocation = AllocationAttr(Allocation("arena", Expr()))


def subtract(op):
    return arith.SubfOp(*op.operands)


@pytest.mark.parametrize(
    ("stage", "edit", "op", "source"),
    [
        (
            "fold-batch-norm",
            Edit("graph.weight", scale_weight, 2),
            "aten.linear",
            f"{FC} (in blocks.1.fc)",
        ),
        (
            "lower-to-kernels",
            replacing("arith.addf", subtract, 2),
            "%head = kernel.map",
            f"{HEAD} (in head)",
        ),
        (
            "fuse-rows",
            replacing("math.exp", lambda op: math.TanhOp(op.operand)),
            "%softmax = kernel",
            SOFTMAX,
        ),
        (
            "pack-operands",
            Edit("graph.weight", scale_weight, 1),
            "%relu = kernel.map",
            f"{FC} (in blocks.0.fc)",
        ),
        (
            "plan-memory",
            Edit("kernel.map", overlap, 1),
            "%relu_1 = kernel.map",
            f"{FC} (in blocks.1.fc)",
        ),
        (
            "lower-to-loops",
            replacing("arith.addf", subtract),
            "%relu = kernel.map",
            f"{FC} (in blocks.0.fc)",
        ),
        ("expand-math", replacing("arith.mulf", subtract, -1), "%softmax = kernel.map", SOFTMAX),
    ],
)
def test_a_fault_in_one_of_our_own_passes_is_found(stage, edit, op, source, monkeypatch):
    spoil(monkeypatch, stage, edit)
    result = verdict()
    assert (result.stage, result.source) == (stage, source)
    assert op in result.op


def test_a_fault_in_an_operators_lowering_is_found(monkeypatch):
    monkeypatch.setattr(stepwell.lowering.to_kernel.scalar.Scalar, "__neg__", lambda x: x)
    result = stepwell.compile(lambda x: (x.exp().neg() + x).sum(0), x := torch.randn(3, 4)).verify(
        x
    )
    assert (result.stage, result.op.split()[0]) == ("lower-to-kernels", "%neg")


def test_writes_are_compared_and_nothing_is_changed():
    def body(m, x):
        m.total.add_(x.sum(0))
        x.mul_(m.total)
        return x.shape[0], x + 1

    model, x = Model(body, total=torch.randn(4)), torch.randn(3, 4)
    reference, before = copy.deepcopy(model), x.clone()
    compiled = stepwell.compile(model, x)
    assert compiled.verify(x)
    assert torch.equal(x, before) and torch.equal(model.total, reference.total)
    torch.testing.assert_close(compiled(x), reference(before))

    model = Model(lambda m, x: (m.total.add_(x), x * 2)[1], total=torch.randn(4))
    wrong = replacing("aten.add", lambda op: aten.sub(op.result.type, **op.arguments))
    assert "aten.sub" in stepwell.compile(model, x[0], passes=[wrong]).verify(x[0]).op


def test_arguments_may_come_as_they_may_in_a_call():
    def nested(pair, options, scale):
        return {"sum": pair[0] + pair[1], "rest": [options["x"].mul_(scale), None]}

    x = torch.randn(3)
    compiled = stepwell.compile(nested, ([x, x], {"x": x, "flag": True}), {"scale": 2.5})
    assert compiled.verify((x + 1, x + 2), {"flag": True, "x": x.numpy()}, 2.5)


def test_an_exported_program_and_a_foreign_target(tmp_path):
    model, x = net()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "net.pt2")
    foreign = (
        "aarch64" if stepwell.lowering.target.cpu.host_architecture() == "x86_64" else "x86-64-v3"
    )
    result = stepwell.compile(tmp_path / "net.pt2", target=foreign).verify(x)
    assert result and list(result.errors)[-1] == "plan-memory"
    assert "cannot run the later stages" in str(result)


def test_every_kind_of_kernel(monkeypatch):
    def body(m, x, ids):
        rows = m.lstm(m.table(ids))[0]
        scores = nn.functional.scaled_dot_product_attention(
            rows[None], rows[None], rows[None], is_causal=True
        )
        picked = (
            x[x > 0].cumsum(0).half().float(),
            x.round().topk(3, sorted=False),
            x.sort().indices,
        )
        return scores, picked, x.scatter_add(1, ids[None] % 5, x), nn.functional.gelu(x).lgamma()

    monkeypatch.setattr(bodies, "MOST_ELEMENTS", 40)
    model, inputs = (
        Model(body, table=nn.Embedding(9, 4), lstm=nn.LSTM(4, 6)),
        (torch.randn(2, 7), torch.randint(9, (5,))),
    )
    compiled = stepwell.compile(model, inputs)
    for name in ("attention", "check", "scan", "scatter", "sort", "position"):
        assert f"kernel.{name}" in compiled.stages["plan-memory"]
    assert compiled.verify(*inputs)


def test_winograd_tiles():
    model, x = randomised(nn.Conv2d(32, 32, 3, padding=1)), torch.randn(1, 32, 23, 30)
    compiled = stepwell.compile(model, x)
    assert "winograd[" in compiled.stages["plan-memory"]
    assert compiled.verify(x)


def test_the_evaluator_has_every_function_that_the_compiler_does():
    elsewhere = {"constant", "bitcast", "cmpf", "cmpi", "index_cast", "floordivsi"}
    compiled = {name for name in RULES if name.startswith(("arith.", "math."))}
    assert compiled - set(scalars.FUNCTIONS) == {f"arith.{name}" for name in elsewhere}


def test_what_cannot_be_verified():
    model, x = nn.Linear(1100, 1100), torch.randn(1, 1100)
    compiled = stepwell.compile(model.eval(), x)
    with pytest.raises(stepwell.InputError, match="compiled for 1100"):
        compiled.verify(x[:, :5])
    nn.init.normal_(model.bias)
    with pytest.raises(stepwell.Error, match="has changed since it was compiled"):
        compiled.verify(x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(stepwell.Error, match="Keep it in a variable"):
        compiled.verify(x)
