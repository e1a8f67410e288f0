import random

import pytest
import torch
from random_programs import Program
from support import assert_every_op_has_a_source, assert_stages_parse_back

import stepwell
from stepwell.compiler.pipeline import PIPELINE

QUICK, LONG = range(24), range(24, 1000)
OPTIONAL = [step.run.name for step in PIPELINE if step.optional]


def compare(seed):
    program, rng = Program(seed), random.Random(seed)
    disable = rng.sample(OPTIONAL, rng.choice([0, 0, 0, 1, 3]))
    compiled = stepwell.compile(
        program,
        program.examples[:1],
        dynamic_shapes=program.dynamic_shapes,
        threads=3,
        disable=disable,
    )
    for x in program.examples:
        for actual, expected in zip(compiled(x), program(x), strict=True):
            largest = max(1, float(expected.abs().max()))
            torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * largest)
    assert_every_op_has_a_source(compiled)
    if seed % 8 == 1:
        assert compiled.verify(program.examples[-1])
    return compiled


@pytest.mark.parametrize("seed", QUICK)
def test_a_random_program_matches_eager(seed):
    compiled = compare(seed)
    if seed % 4 == 0:
        assert_stages_parse_back(compiled)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", LONG)
def test_many_random_programs_match_eager(seed):
    compare(seed)
