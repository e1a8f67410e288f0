"""What would be chosen for CPUs that are not here."""

from dataclasses import replace

import pytest
from support import opt

from stepwell.dialects.tensor import DType
from stepwell.lowering.target.cpu import NAMED_TARGETS, Target, ranked
from stepwell.lowering.target.machine import KB, MACHINES, Machine, as_reported
from stepwell.lowering.target.microkernels import MICROKERNELS
from stepwell.lowering.to_llvm.dots import EMITTERS

V3, V4 = (NAMED_TARGETS[f"x86-64-v{n}"] for n in (3, 4))
LINEAR = """graph.func @main(%x: f32[128, 1024]) {
  %w = graph.weight "w" : f32[96, 1024]
  %y = aten.linear %x, %w : f32[128, 96]
  graph.return %y
}"""
CONVOLUTION = """graph.func @main(%x: f32[1, 128, 16, 16]) {
  %w = graph.weight "w" : f32[128, 128, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1],
    transposed = false, output_padding = [0, 0], groups = 1 : f32[1, 128, 14, 14]
  graph.return %y
}"""


@pytest.fixture
def chosen(monkeypatch):
    def run(target, text, passes=""):
        monkeypatch.setitem(NAMED_TARGETS, "other", target)
        passes = f"lower-to-kernels,fold-views,choose-layouts,{passes}select-schedules"
        status, output, errors = opt("--cpu", "other", "-p", passes, stdin=text)
        assert status == 0, errors
        return output

    return run


def x86(cpu, base, *features):
    return Target.describe("x86_64", cpu, base.features | set(features))


@pytest.mark.parametrize(
    ("target", "bf16", "int8"),
    [
        (x86("znver3", V3), "fma.f32", "avx2.i8"),
        (x86("alderlake", V3, "avxvnni"), "fma.f32", "avx.vnni"),
        (x86("skylake-avx512", V4), "fma.f32", "avx512.i8"),
        (x86("znver4", V4, "avx512bf16", "avx512vnni"), "avx512.bf16", "avx512.vnni"),
        (x86("znver5", V4, "avx512bf16", "avx512vnni", "avxvnni"), "avx512.bf16", "avx512.vnni"),
        (x86("emeraldrapids", V4, "avx512bf16", "avx512vnni"), "fma.f32", "avx512.vnni"),
        (NAMED_TARGETS["aarch64"], "fma.f32", "portable.i8"),
        (
            Target.describe("aarch64", "neoverse-v1", frozenset(["bf16", "dotprod"])),
            "neon.bf16",
            "neon.dotprod",
        ),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_each_precision_takes_the_fastest_microkernel(target, bf16, int8, chosen):
    text = LINEAR.replace("128", "2")
    assert f'microkernel = "{bf16}"' in chosen(target, text, "round-to-bf16,")
    assert f'microkernel = "{int8}"' in chosen(target, text, "quantise-to-int8,")


ZEN_4 = x86("znver4", V4, "avx512vnni", "avx512bf16", "sse4a")
EMERALD_RAPIDS = x86("emeraldrapids", V4, "avx512vnni", "avx512bf16", "avxvnni")


@pytest.mark.parametrize(
    ("cpu", "precision", "names", "fastest"),
    [
        (ZEN_4, "bf16", "v3 v4 v4-vnni v4-bf16", "v4-bf16"),
        (EMERALD_RAPIDS, "bf16", "v3 v4 v4-bf16", "v4"),
        (EMERALD_RAPIDS, "bf16", "v3 v4-bf16", "v4-bf16"),
        (EMERALD_RAPIDS, "int8", "v3-vnni v4 v4-bf16", "v4-bf16"),
        (EMERALD_RAPIDS, "int8", "v3-vnni v4-vnni v4-bf16", "v4-vnni"),
        (x86("alderlake", V3, "avxvnni"), "int8", "v3 v3-vnni v4-vnni", "v3-vnni"),
        (x86("skylake-avx512", V4), "int8", "v3 v4 v4-vnni", "v4"),
    ],
)
def test_the_first_target_that_a_cpu_can_run_is_its_fastest(cpu, precision, names, fastest):
    listed = ranked([NAMED_TARGETS[f"x86-64-{x}"] for x in names.split()], precision)
    assert next(x.name for x in listed if x.features <= cpu.features) == f"x86-64-{fastest}"


def test_tiles_follow_the_registers_and_blocks_the_cache(chosen):
    assert "tile = [4, 24], block = [64, 192, 344]" in chosen(V3, LINEAR)
    assert "tile = [8, 48], block = [128, 192, 512]" in chosen(V4, LINEAR)
    roomy = replace(V4.machine, l2_bytes=2048 * KB)
    assert "block = [128, 48, 1024]" in chosen(replace(V4, machine=roomy), LINEAR)
    shared = replace(V4, machine=replace(roomy, threads_per_core=2))
    assert chosen(shared, LINEAR) == chosen(V4, LINEAR)


def test_many_cores_on_one_memory_do_without_winograds_larger_weights(chosen):
    assert "schedule winograd" in chosen(V4, CONVOLUTION, "use-winograd,")
    crowded = replace(V4, machine=replace(V4.machine, cores=128))
    assert "schedule winograd" not in chosen(crowded, CONVOLUTION, "use-winograd,")


def test_slow_multiplications_do_not_double_the_weights_for_a_tiny_image(chosen):
    tiny = CONVOLUTION.replace("128", "512").replace("16, 16", "9, 9").replace("14, 14", "7, 7")
    zen4 = replace(V4, machine=MACHINES["znver4"])
    assert "schedule winograd" in chosen(zen4, CONVOLUTION, "use-winograd,")
    assert "schedule winograd" not in chosen(zen4, tiny, "use-winograd,")


def test_each_microkernel_has_an_emitter_and_each_type_a_portable_one():
    assert {x.instruction for x in MICROKERNELS.values()} == {"fma", *EMITTERS}
    portable = {(x.lhs, x.rhs) for x in MICROKERNELS.values() if x.bits is None}
    assert {(x.lhs, x.rhs) for x in MICROKERNELS.values()} == portable
    assert [x.depth for x in V3.microkernels(DType.i8, DType.i8)] == [4, 4]


def test_the_hosts_model_is_read_from_linux(tmp_path):
    typical = Machine(latency=5)
    assert as_reported(typical, tmp_path) == typical
    for name, text in {
        "cache/index0/size": "48K\n",
        "cache/index2/size": "2048K\n",
        "topology/thread_siblings": "00000001,00000001\n",
        "topology/core_siblings": "00ffffff,00ffffff\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    expected = replace(typical, cores=24, threads_per_core=2, l1_bytes=48 * KB, l2_bytes=2048 * KB)
    assert as_reported(typical, tmp_path) == expected
