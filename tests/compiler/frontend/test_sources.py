import pytest
from small_models import FC, HEAD, NORM, RELU, SOFTMAX, net
from support import assert_every_op_has_a_source, check

from stepwell.compiler.stages.reading import parse_listing
from stepwell.dialects.source import Source, sources_within


@pytest.fixture(scope="module")
def compiled():
    return check(*net())


def places(compiled, stage, name):
    ops = parse_listing(compiled._record.stages[stage].listing).walk()
    return [(Source.of(op).file_and_line, Source.of(op).module) for op in ops if op.name == name]


def test_every_op_of_every_stage_has_a_line(compiled):
    assert_every_op_has_a_source(compiled)


def test_an_op_keeps_its_own_line_in_a_fused_kernel_and_in_its_loops(compiled):
    assert places(compiled, "plan-memory", "arith.select") == [
        (RELU, "blocks.0"),
        (RELU, "blocks.1"),
    ]
    assert {line for line, _ in places(compiled, "lower-to-loops", "math.fma")} == {FC, HEAD}
    assert set(places(compiled, "lower-to-loops", "math.exp")) == {(SOFTMAX, "")}
    assert (RELU, "blocks.0") in places(compiled, "expand-math", "native.lanewise")


def test_a_kernel_knows_all_that_it_has_absorbed(compiled):
    first, second, head, softmax = compiled._record.kernels
    assert first.function == second.function
    assert [(source.file_and_line, source.module) for source in second.sources] == [
        (FC, "blocks.1.fc"),
        (NORM, "blocks.1.norm"),
        (RELU, "blocks.1"),
    ]
    assert [{x.file_and_line for x in k.sources} for k in (head, softmax)] == [{HEAD}, {SOFTMAX}]


def test_each_call_of_a_shared_function_has_its_own_module(compiled):
    (main,) = (op for op in compiled._record.loops.ops if op.sym_name.data == "main")
    assert {"blocks.0.fc", "blocks.1.fc", "head"} <= {x.module for x in sources_within(main)}
