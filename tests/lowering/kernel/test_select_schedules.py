"""Schedules in the IR: any that is accepted gives the right numbers, on any number of threads."""

import random
import re
import shutil
from dataclasses import fields, replace

import pytest
import torch
import torch.nn.functional as F
from checking import compile_and_check
from exact_layers import exact, rows
from support import (
    assert_close_overall,
    assert_matches,
    check,
    in_sweep,
    randomised,
    stage_file,
)
from torch import nn
from xdsl.passes import ModulePass

import stepwell
from stepwell.compiler.stages.dump import MANIFEST
from stepwell.lowering.kernel.select_schedules import check_schedule, scheduled_kernels
from stepwell.lowering.to_loops.schedules.errors import ImpossibleSchedule
from stepwell.lowering.to_loops.schedules.schedule import SCHEDULES, schedule_of
from stepwell.runtime.function import Function

r = torch.randn


class Shuffle(ModulePass):
    """Gives each kernel a random schedule, among those that pass the check."""

    name, after = "shuffle", "select-schedules"

    def __init__(self, draw):
        vars(self)["draw"] = draw

    def apply(self, ctx, module):
        for kernel in scheduled_kernels(module):
            others = [x for x in SCHEDULES.values() if x.applies_to(kernel)]
            if chosen := self.draw.choice(others).select(kernel, ctx.target, None):
                kernel.schedule = chosen[0].attribute
            for _ in range(150):
                good, kernel.schedule = kernel.schedule, self.changed(kernel).attribute
                try:
                    check_schedule(kernel, ctx.target)
                except ImpossibleSchedule:
                    kernel.schedule = good

    def changed(self, kernel):
        draw, schedule = self.draw, schedule_of(kernel)

        def number():
            return draw.randint(1, 9) * draw.choice([1, 1, 4, 8, 16])

        name = draw.choice(fields(schedule)).name
        match getattr(schedule, name):
            case str():
                value = draw.choice(["fma.f32", "portable.i8", "portable.u8", "avx2.i8", "sdot"])
            case tuple(old):
                value = tuple(draw.choice([x, number()]) for x in old)
            case _:
                value = number()
        return replace(schedule, **{name: value})


def masked_attention(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep)


def attention_inputs(queries):
    return r(2, 6, queries, 20), r(2, 6, 300, 20), r(2, 6, 300, 35), r(2, 1, queries, 300) > -1


CASES = {
    "product": lambda: (nn.Linear(530, 141), lambda n: [r(n, 530)], {0: "n"}),
    "tall product": lambda: (nn.Linear(31, 50), lambda n: [r(333, 31)], None),
    "convolution": lambda: (nn.Conv2d(18, 37, 3, 2, 1), lambda n: [r(2, 18, 11, 13)], None),
    "winograd": lambda: (nn.Conv2d(32, 40, 3, 1, 1), lambda n: [r(1, 32, 25, 30)], None),
    "depthwise": lambda: (nn.Conv2d(75, 75, 3, 1, 1, groups=75), lambda n: [r(1, 75, 3, 13)], None),
    "few columns": lambda: (nn.Linear(70, 2), lambda n: [r(n, 70)], {0: "n"}),
    "rows": lambda: (lambda x: x.softmax(1) + x.sum(0), lambda n: [r(n, 77)], {0: "n"}),
    "attention": lambda: (masked_attention, attention_inputs, {2: "n"}),
    "int8": lambda: (exact(nn.Linear(300, 70)), lambda n: [rows(n, 300)], {0: "n"}),
}


@pytest.mark.parametrize("seed", [*range(len(CASES)), *map(in_sweep, range(len(CASES), 400))])
@pytest.mark.usefixtures("exact_numbers")
@torch.no_grad()
def test_any_accepted_schedule_is_right(seed):
    name = list(CASES)[seed % len(CASES)]
    model, inputs, axes = CASES[name]()
    shapes = [axes, None, None, axes] if name == "attention" else [axes]
    usual, *checked = compile_and_check(
        model.eval() if isinstance(model, nn.Module) else model,
        tuple(inputs(5)),
        dynamic_shapes=axes and shapes,
        precision="int8" if name == "int8" else "f32",
        passes=[Shuffle(random.Random(seed))],
    )
    assert usual.stages["shuffle"] != usual.stages["select-schedules"]
    for x in map(inputs, (1, 13, 70) if axes else [0]):
        assert_close_overall(result := usual(*x), model(*x))
        assert all(torch.equal(function(*x), result) for function in checked)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    model, folder = randomised(nn.Linear(100, 96)), tmp_path_factory.mktemp("dump")
    check(model, r(64, 100), dump=folder, target="x86-64-v2")
    return model, folder


def edited(dump, tmp_path, old, new, stage="select-schedules"):
    file = stage_file(shutil.copytree(dump[1], tmp_path / "dump"), stage)
    text, count = re.subn(old, new, file.read_text())
    assert count == 1
    file.write_text(text)
    return file


TILE = r"tile = \[\d+, \d+\]"


def test_an_edited_tile_is_obeyed(dump, tmp_path):
    compiled = stepwell.compile(file := edited(dump, tmp_path, TILE, "tile = [2, 20]"))
    assert "f32[1, 5, 100, 20]" in compiled.stages["pack-operands"]
    assert compiled.stages["lower-to-loops"].count("math.fma") == 2 * 5
    assert_matches(compiled, dump[0], r(64, 100))
    other = stepwell.compile(file, target="aarch64")
    assert "another target" in other.remarks[0].message
    assert "tile = [2, 20]" not in other.stages["plan-memory"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TILE, "tile = [40, 12]", r":\d+:5: a tile of 40 x 12 needs 124 vector registers, and"),
        (TILE, "tile = [4, 10]", "must be a multiple of 4"),
        (TILE, "tile = [0, 12]", "tile must be a list of 2 whole numbers from 1"),
        (TILE, "tile = [-4, 12]", "tile must be a list of 2 whole numbers from 1"),
        (TILE, "tile = 4", "tile must be a list of 2"),
        (TILE, "tile = [4.5, 12]", r":\d+:\d+: "),
        (TILE, "tiles = [4, 12]", "contraction has the parameters .*tile, block"),
        (TILE, "tile = [4, 12], tile = [4, 12]", "given twice"),
        ("fma.f32", "avx512.bf16", r"on x86-64-v2, this product's microkernel is one of \['fma"),
        (r", 100\], streams", ", 99], streams", "a K block is a multiple of 4"),
        (r"block = \[.*?\]", "block = [64, 999999, 4]", "bytes of stack, .* make them smaller"),
        ("contraction", "fastest", "there is no schedule fastest"),
        (
            r"contraction\(.*\)",
            "sort(grain = 1)",
            "sort cannot compute this kernel; use contraction",
        ),
    ],
)
def test_an_impossible_schedule_is_a_clear_error(old, new, message, dump, tmp_path):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(edited(dump, tmp_path, old, new))


def test_a_tiles_width_is_settled_once_the_weights_are_packed(dump, tmp_path):
    with pytest.raises(stepwell.CompileError, match="width, edit select-schedules"):
        stepwell.compile(edited(dump, tmp_path, TILE, "tile = [2, 20]", "plan-memory"))


def test_a_dump_from_another_cpu_gets_schedules_for_this_one(dump, tmp_path):
    file = edited(dump, tmp_path, "fma.f32", "that.cpus.own")
    manifest = file.with_name(MANIFEST)
    manifest.write_text(manifest.read_text().replace('"cpu": "x86-64-v2"', '"cpu": "another"'))
    assert_matches(stepwell.compile(file), dump[0], r(64, 100))


def test_a_deleted_schedule_is_chosen_again(dump, tmp_path):
    compiled = stepwell.compile(edited(dump, tmp_path, r"schedule .*\)", "", "plan-memory"))
    assert "that fit its panels" in compiled.remarks[0].message
    assert_matches(compiled, dump[0], r(64, 100))


@torch.no_grad()
def test_more_threads_get_more_tasks_and_the_same_numbers():
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1, 2), nn.Conv2d(64, 64, 3, 1, 1)]
    layers += [nn.Conv2d(64, 512, 1, 10), nn.Conv2d(512, 512, 3, padding=1, groups=512)]
    model, x = nn.Sequential(*layers).eval(), r(1, 3, 66, 66)
    compiled = stepwell.compile(model, x, threads=32, target="x86-64-v2")
    assert_close_overall(expected := compiled(x), model(x))
    for threads in (1, 2, 5, 300):
        assert torch.equal(Function(compiled._program, threads)(x), expected)

    target, kernels = compiled._record.target, compiled._record.kernels
    few = {k.schedule: k.tasks(target, 2).constant for k in kernels}
    many = {k.schedule: k.tasks for k in compiled.profile(x).kernels}
    for kind in ("bands", "winograd"):
        assert many[kind] >= 32 and many[kind] >= few[kind], kind
    assert many["bands"] > few["bands"] and many["winograd"] > few["winograd"]
