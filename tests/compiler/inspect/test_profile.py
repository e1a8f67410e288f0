import json
from itertools import pairwise

import pytest
import torch
from small_models import BATCH, FC, HEAD, SOFTMAX, hostile_net, line_of, net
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
    assert sorted(row.split()[10] for row in rows) == sorted([FC, FC, HEAD, SOFTMAX])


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


def test_kernels_are_named_for_what_they_do():
    def body(m, image, rows, x):
        return m.conv(image), m.table(rows), torch.zeros(3, 4).index_add(0, rows, x)

    model = Model(body, conv=nn.Conv2d(16, 16, 3, stride=2), table=nn.Embedding(3, 4))
    inputs = torch.randn(1, 16, 9, 9), torch.tensor([0, 2, 2, 1, 0]), torch.randn(5, 4)
    kernels = {k.name.rpartition("_")[0]: k for k in check(model, *inputs).profile(*inputs).kernels}
    assert kernels.keys() == {"copy", "convolution", "index_check", "gather", "fill", "scatter_sum"}
    assert (kernels["copy"].flops, kernels["copy"].operators) == (0, ("convolution",))
    assert (kernels["scatter_sum"].flops, kernels["scatter_sum"].schedule) == (20, "scatter")
    assert kernels["convolution"].flops >= 2 * 4 * 4 * 16 * 16 * 9


@pytest.mark.parametrize(
    ("function", "kind", "flops"),
    [
        (lambda x: x.cumsum(1), "scan", 12 * 12),
        (lambda x: torch.fft.fft(x[:, :8] * 1j).imag, "fourier", 12 * 5 * 8 * 3),
        (lambda x: torch.linalg.lu_factor(x)[0], "eliminate", 2 * 12**3 // 3),
    ],
)
def test_work_between_elements_is_counted(function, kind, flops):
    profile = stepwell.compile(function, x := torch.randn(12, 12)).profile(x)
    (kernel,) = (k for k in profile.kernels if k.name.startswith(kind))
    assert flops <= kernel.flops < 1.5 * flops


def test_merged_linears_share_their_kernel_by_their_sizes():
    def body(m, x):
        narrow = m.narrow(x)
        return narrow, m.wide(x)

    model = Model(body, narrow=nn.Linear(64, 32), wide=nn.Linear(64, 96))
    compiled = stepwell.compile(model, x := torch.randn(4, 64), precision="bf16")
    (merged,) = (k for k in compiled.profile(x).kernels if k.name.startswith("matmul"))
    assert (merged.module, merged.precision) == ("wide", "bf16")
    assert merged.shares == pytest.approx({line_of(body, 2): 0.75, line_of(body, 1): 0.25})


def test_a_chain_of_bands_counts_all_bands_and_is_put_on_its_costliest_line():
    def body(m, x):
        y = m.conv(x).relu()
        return nn.functional.max_pool2d(y, 2).flatten(2).amax(2)

    model, x = Model(body, conv=nn.Conv2d(3, 32, 5, padding=2)), torch.randn(1, 3, 128, 128)
    profile = stepwell.compile(model, x, target="x86-64-v2").profile(x)
    (bands,) = (k for k in profile.kernels if k.schedule == "bands")
    assert bands.source == line_of(body, 1) and bands.shares[bands.source] > 0.9
    assert bands.flops == pytest.approx(2 * 128 * 128 * 32 * 3 * 25, rel=0.05)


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
