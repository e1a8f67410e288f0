import pytest
import torch
from checking import compile_and_check
from random_networks import Network
from support import (
    assert_close_overall,
    assert_every_op_has_a_source,
    assert_stages_parse_back,
    in_sweep,
)
from verdicts import small_cache

from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target.cpu import NAMED_TARGETS

QUICK, ALL = (0, 1, 2, 4), 400
PASSES = "fold-views", "choose-layouts", "fuse-epilogues", "fold-padding", "write-in-place"
TARGETS = [x.name for x in NAMED_TARGETS.values() if not x.extension and not needs_of(x).missing()]


@pytest.mark.parametrize("seed", [x if x in QUICK else in_sweep(x) for x in range(ALL)])
def test_a_random_network_matches_eager(seed):
    model = Network(seed)
    target = model.rng.choice(TARGETS)
    with small_cache(target, model.rng.choice([16 << 10, 64 << 10, 256 << 10])):
        disable = model.rng.sample(PASSES, model.rng.choice([0, 0, 0, 1]))
        compiled, *checked = compile_and_check(model, model.example, target=target, disable=disable)
        if seed % 3 == 0:
            assert compiled.verify(model.example)
    with torch.no_grad():
        for function in (compiled, *checked):
            assert_close_overall(function(model.example), model(model.example))
    assert_stages_parse_back(compiled, ["plan-memory"])
    assert_every_op_has_a_source(compiled)
