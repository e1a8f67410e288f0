import pytest
import torch
from random_networks import Network, use_small_cache
from support import assert_close_overall, assert_every_op_has_a_source, assert_stages_parse_back

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target import NAMED_TARGETS

QUICK, ALL = 6, 400
PASSES = "fold-views", "choose-layouts", "fuse-epilogues", "fold-padding", "write-in-place"
TARGETS = [name for name, target in NAMED_TARGETS.items() if not needs_of(target).missing()]


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(QUICK, ALL))]
)
def test_a_random_network_matches_eager(seed, monkeypatch):
    model = Network(seed)
    target = model.rng.choice(TARGETS)
    use_small_cache(monkeypatch, target, model.rng.choice([16 << 10, 64 << 10, 256 << 10]))
    disable = model.rng.sample(PASSES, model.rng.choice([0, 0, 0, 1]))
    compiled = stepwell.compile(model, (model.example,), target=target, disable=disable)
    with torch.no_grad():
        assert_close_overall(compiled(model.example), model(model.example))
    assert_stages_parse_back(compiled, ["plan-memory"])
    assert_every_op_has_a_source(compiled)
    if seed % 3 == 0:
        assert compiled.verify(model.example)
