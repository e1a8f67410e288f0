"""Dataclasses and mappings of other classes, as arguments and as results."""

import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from support import assert_equal_to_rounding, assert_matches
from torch.utils import _pytree as pytree
from transformers import BatchEncoding

import stepwell
from stepwell import CompileError, InputError

r = torch.randn


@dataclass
class Observation:
    position: torch.Tensor
    speed: torch.Tensor
    note: str | None = None

    def __post_init__(self):
        self.speed = self.speed * 2

    def later(self):
        return self.position + self.speed


@dataclass(frozen=True, slots=True)
class Plan:
    steps: list[Observation]
    count: int


def planned(first, others):
    assert isinstance(first, Observation)
    return Plan([Observation(first.later(), x.speed, "next") for x in others["all"]], 2)


def observations(rows):
    return Observation(r(rows, 3), r(rows, 3)), {"all": [Observation(r(3), r(3))]}


ROWS = {0: "n"}


@pytest.mark.parametrize(
    "shapes",
    [
        {"first": {"position": ROWS, "speed": ROWS}},
        [[ROWS, ROWS, None], None],
    ],
)
def test_dataclasses_in_and_out(shapes):
    compiled = stepwell.compile(planned, observations(4), None, shapes)
    ours, theirs = compiled(*(given := observations(7))), planned(*given)
    assert (type(ours), ours.count, type(ours.steps[0])) == (Plan, 2, Observation)
    assert vars(ours.steps[0]).pop("note") == vars(theirs.steps[0]).pop("note")
    assert_equal_to_rounding(vars(ours.steps[0]), vars(theirs.steps[0]))
    assert compiled.verify(*given)
    assert Observation not in pytree.SUPPORTED_NODES


def test_a_loaded_function_and_a_cached_one_take_dataclasses(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    given = observations(4)
    compiled, cached = (stepwell.compile(planned, given) for _ in range(2))
    assert cached._record.is_reused and type(cached(*given)) is Plan
    for function in (cached, pickle.loads(pickle.dumps(compiled))):
        assert_equal_to_rounding(function(*given).steps[0].speed, planned(*given).steps[0].speed)


def test_mistakes_are_named():
    with pytest.raises(CompileError, match="Observation has no 'sped'"):
        stepwell.compile(planned, observations(4), None, {"first": {"sped": ROWS}})
    with pytest.raises(InputError, match="first must be a Observation"):
        stepwell.compile(planned, observations(4))(r(3), observations(4)[1])


def test_a_batch_encoding_by_position():
    def function(batch):
        return batch.input_ids * batch["attention_mask"]

    def encoded(length):
        return BatchEncoding(
            {x: torch.randint(9, (2, length)) for x in ("input_ids", "attention_mask")}
        )

    shapes = [{name: {1: "seq"} for name in encoded(5)}]
    compiled = stepwell.compile(function, (encoded(5),), None, shapes)
    assert_matches(compiled, function, batch := encoded(8))
    assert torch.equal(compiled(dict(batch)), function(batch))


def test_a_namespace():
    compiled = stepwell.compile(lambda a: SimpleNamespace(y=a.x * 2), SimpleNamespace(x=r(3)))
    assert torch.equal(compiled(SimpleNamespace(x=(x := r(3)))).y, x * 2)
