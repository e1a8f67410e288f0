import json
from itertools import pairwise

import pytest
import torch
from small_models import BATCH, FC, HEAD, SOFTMAX, hostile_net, net
from support import Model, check
from torch import nn

import stepwell


@pytest.fixture(scope="module")
def compiled():
    return check(*net(), dynamic_shapes=BATCH)


def test_each_kernel_has_its_line_and_its_work(compiled):
    profile = compiled.profile(torch.randn(10, 24))
    assert [(k.name, k.source, k.module, k.calls) for k in profile.kernels] == [
        ("matmul_0", FC, "blocks.0.fc", 1),
        ("matmul_0", FC, "blocks.1.fc", 1),
        ("matmul_1", HEAD, "head", 1),
        ("reduce_2", SOFTMAX, "", 1),
    ]
    first = profile.kernels[0]
    assert first.operators == ("addmm", "batch_norm", "relu")
    assert first.flops == 2 * 10 * 24 * 24 + 10 * 24
    assert first.bytes == 4 * (10 * 24 + 24 * 24 + 24 + 10 * 24)
    assert first.gflops_per_second == first.flops / first.seconds / 1e9
    assert first.gb_per_second == first.bytes / first.seconds / 1e9
    assert compiled.profile(torch.randn(20, 24)).kernels[0].flops == 2 * first.flops
    heading, *rows, _ = str(profile).splitlines()
    assert "GFLOP/s" in heading and "GB/s" in heading
    assert sorted(row.split()[8] for row in rows) == sorted([FC, FC, HEAD, SOFTMAX])


def test_the_trace_has_the_calls_one_after_another(compiled, tmp_path):
    compiled.profile(torch.randn(10, 24)).save_trace(file := tmp_path / "trace.json")
    events = json.loads(file.read_text())["traceEvents"]
    assert [(x["ph"], x["args"]["source"]) for x in events] == [
        ("X", x) for x in (FC, FC, HEAD, SOFTMAX)
    ]
    assert events[0]["ts"] == 0
    assert all(a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(events))


def test_ordinary_calls_have_no_probes(compiled):
    compiled.profile(torch.randn(3, 24))
    assert b"stepwell_probe" in compiled._profiler._function._program.build.code[0]
    assert b"stepwell_probe" not in compiled._program.build.code[0]
    assert compiled._library is not compiled._profiler._function._library


def test_a_profile_changes_neither_inputs_nor_state():
    model = Model(lambda m, x: m.count.add_(1) * x.add_(1), count=torch.zeros(()))
    compiled = stepwell.compile(model, x := torch.zeros(3))
    compiled.profile(x)
    assert compiled(x).tolist() == [1, 1, 1]


def test_loops_branches_and_sizes_from_data():
    def body(m, x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return m.rnn(chosen)[0], x[x > 0].exp()

    compiled = stepwell.compile(Model(body, rnn=nn.RNN(4, 3)), torch.randn(6, 4))
    x = torch.ones(6, 4)
    x[0] = -1
    kernels = {name: k for k in compiled.profile(x).kernels for name in k.operators}
    assert "sin" in kernels and "cos" not in kernels
    assert kernels["recurrent"].calls == 6
    assert kernels["exp"].flops == 20


def test_bad_input(compiled, tmp_path):
    with pytest.raises(stepwell.InputError, match="compiled for 24"):
        compiled.profile(torch.randn(3, 5))
    with pytest.raises(stepwell.Error, match="there is no folder"):
        compiled.profile(torch.randn(3, 24)).save_trace(tmp_path / "absent" / "trace.json")


def test_the_summary(compiled):
    for text in (repr(compiled), compiled._repr_html_()):
        assert "x: float32[batch, 24]" in text
        assert "4, in 3 function(s), from 11 operator(s)" in text


def test_names_from_the_model_stay_text():
    model, x = hostile_net()
    compiled = stepwell.compile(model, (x,))
    profile = compiled.profile(x)
    for text, lines in ((str(profile), len(profile.kernels) + 2), (repr(compiled), 9)):
        assert "\x1b" not in text and len(text.splitlines()) == lines
    assert "<img" not in compiled._repr_html_() and "&lt;img" in compiled._repr_html_()
