"""Random operators have PyTorch's distributions, and numbers that follow from a seed."""

import math
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_matches, assert_stages_parse_back
from torch import distributions
from torch._higher_order_ops import scan

import stepwell
from stepwell import CompileError, InputError

COUNT = 200_000
X = torch.zeros(COUNT)
NORMAL = distributions.Normal(0.0, 1.0).cdf


def seeded(function, *args, **options):
    (compiled := stepwell.compile(function, args, **options)).seed(0)
    return compiled


def assert_counts_fit(counts, probabilities):
    """Pearson's statistic lies within five of its standard deviations."""
    expected = counts.sum() * torch.as_tensor(probabilities, dtype=torch.float64)
    assert not counts[expected == 0].any()
    statistic, freedom = ((counts - expected) ** 2 / expected).nansum(), len(counts) - 1
    assert statistic < freedom + 5 * math.sqrt(2 * freedom) + 5


def assert_uniform(fractions, bins=50):
    assert_counts_fit(fractions.double().histc(bins, 0, 1), [1 / bins] * bins)


def test_the_generator_is_threefry():
    """The known answers of its authors, for a key and a counter of zeros, of ones and of pi."""
    words = [
        [[0, 0], [0, 0], [0x6B200159, 0x99BA4EFE]],
        [[0xFFFFFFFF] * 2, [0xFFFFFFFF] * 2, [0x1CB996FC, 0xBB002BE7]],
        [[0x13198A2E, 0x03707344], [0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]],
    ]
    key, counter, answer = torch.from_numpy(np.uint32(words).view(np.int64))[..., 0].T
    compiled = stepwell.compile(lambda a, b: torch.ops.stepwell.threefry(a, b), (key, counter))
    assert torch.equal(compiled(key, counter), answer)
    assert torch.equal(torch.ops.stepwell.threefry(key, counter), answer)


CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape), lambda y: y),
    "rand in float64": (lambda x: torch.rand_like(x, dtype=torch.float64), lambda y: y),
    "randn": (lambda x: torch.randn(x.shape), NORMAL),
    "randn in float64": (lambda x: torch.randn_like(x.double()), NORMAL),
    "uniform_": (lambda x: x.clone().uniform_(-2, 3), lambda y: (y + 2) / 5),
    "normal_": (lambda x: x.clone().normal_(1, 3), lambda y: NORMAL((y - 1) / 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 3), lambda y: NORMAL((y - 1) / 3)),
    "exponential_": (lambda x: x.clone().exponential_(2), lambda y: 1 - (-2 * y).exp()),
    "rsample": (lambda x: distributions.Normal(x, 1, validate_args=True).rsample(), NORMAL),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_distribution(name):
    draw, cdf = CONTINUOUS[name]
    compiled = seeded(lambda x: (draw(x), draw(x)), X)
    (first, second), (later, _) = compiled(X), compiled(X)
    assert first.dtype == draw(X).dtype
    assert_uniform(cdf(first))
    # Neighbours, operators and calls are independent, so their joint cells are filled evenly.
    for a, b in ((first[::2], first[1::2]), (first, second), (first, later)):
        assert_uniform(((cdf(a) * 7).floor().clamp(max=6) + cdf(b)) / 7, bins=49)


def test_the_tails_of_randn():
    drawn = seeded(torch.randn_like, x := torch.zeros(4_000_000))(x).abs()
    tails = [2 * NORMAL(torch.tensor(-float(n), dtype=torch.float64)) for n in range(5)] + [0]
    assert_counts_fit(drawn.clamp(max=4).long().bincount(), -torch.tensor(tails).diff())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_never_rounds_up_to_one(dtype):
    drawn = seeded(torch.rand_like, X.to(dtype))(X.to(dtype))
    assert drawn.dtype is dtype and drawn.min() == 0 and drawn.max() < 1
    assert_uniform(drawn, bins=16)


WEIGHTS = torch.tensor([0, 1.0, 0, 3, 4, 0])
DISCRETE = {
    "randint": (lambda x: torch.randint(-3, 4, x.shape) + 3, [1 / 7] * 7),
    "randint_like": (lambda x: torch.randint_like(x, 5), [0.2] * 5),
    "a wide randint": (lambda x: torch.randint(3 << 40, x.shape) >> 40, [1 / 3] * 3),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), [0.7, 0.3]),
    "bernoulli_": (lambda x: x.clone().bernoulli_(0.9), [0.1, 0.9]),
    "certain": (lambda x: torch.bernoulli(x) + torch.bernoulli(x + 1), [0, 1]),
    "one of each row": (lambda x: (WEIGHTS + x[:, None]).multinomial(1), WEIGHTS / 8),
    "with replacement": (lambda x: WEIGHTS.multinomial(len(x), True), WEIGHTS / 8),
    "the second without": (
        lambda x: (WEIGHTS + x[:, None]).multinomial(2)[:, 1],
        [0, 3 / 40 + 1 / 8, 0, 3 / 56 + 3 / 8, 1 / 14 + 3 / 10, 0],
    ),
    "Categorical": (
        lambda x: distributions.Categorical(WEIGHTS + x[:, None]).sample(),
        WEIGHTS / 8,
    ),
    "gumbel_softmax": (
        lambda x: F.gumbel_softmax(WEIGHTS.log() + x[:, None]).argmax(1),
        WEIGHTS / 8,
    ),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_distribution(name):
    draw, probabilities = DISCRETE[name]
    drawn, theirs = seeded(draw, X)(X), draw(X)
    assert (drawn.dtype, drawn.shape) == (theirs.dtype, theirs.shape)
    assert_counts_fit(drawn.long().flatten().bincount(minlength=len(probabilities)), probabilities)


def test_a_distribution_checks_its_parameters_in_each_call():
    def density(x, scale):
        return distributions.Normal(0, scale, validate_args=True).log_prob(x)

    compiled = stepwell.compile(density, given := (torch.randn(9), torch.rand(9) + 1))
    assert_matches(compiled, density, *given)
    with pytest.raises(InputError, match="parameters and values must be valid"):
        compiled(given[0], -given[1])


def test_randperm_gives_each_order_equally_often():
    compiled = seeded(lambda x: torch.randperm(x.shape[0]), X[:9], dynamic_shapes=[{0: "n"}])
    assert torch.equal(compiled(X[:1000]).sort().values, torch.arange(1000))
    orders = torch.stack([compiled(X[:4]) for _ in range(4000)])
    assert_counts_fit(orders.unique(dim=0, return_counts=True)[1], [1 / 24] * 24)


def noisy(x):
    return x + torch.randn_like(x), torch.rand(2)


def test_a_seed_repeats_the_calls_on_any_number_of_threads(tmp_path):
    one, many = (stepwell.compile(noisy, X, threads=n) for n in (1, 5))
    one.save(tmp_path / "f.stepwell")
    functions = one, many, stepwell.load(tmp_path / "f.stepwell"), pickle.loads(pickle.dumps(one))
    for seed in (lambda f, n: torch.manual_seed(n), lambda f, n: f.seed(n)):
        runs = []
        for function, number in (*((f, 7) for f in functions), (one, 8)):
            seed(function, number)
            runs.append(torch.stack([function(X)[0], function(X)[0]]))
        assert all(torch.equal(run, runs[0]) for run in runs[1:-1])
        assert not torch.equal(runs[0], runs[-1]) and not torch.equal(*runs[0])
    with pytest.raises(InputError, match="whole number"):
        one.seed(0.5)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("own_seed", [False, True])
def test_each_child_draws_other_numbers_until_it_is_seeded(own_seed):
    compiled, (reading, writing) = stepwell.compile(lambda x: torch.rand(2), X[:1]), os.pipe()
    seed = compiled.seed if own_seed else torch.manual_seed
    seed(1)

    def draws():
        first = compiled(X[:1])
        seed(2)
        return torch.cat([first, compiled(X[:1])]).numpy().tobytes()

    for _ in range(2):
        if (child := os.fork()) == 0:
            os.write(writing, draws())
            os._exit(0)
        os.waitpid(child, 0)
    drawn = [os.read(reading, 16), os.read(reading, 16), draws()]
    assert (len({x[:8] for x in drawn}), len({x[8:] for x in drawn})) == (3, 1)


def test_each_round_of_a_loop_draws_anew():
    compiled = seeded(
        lambda x: scan(lambda h, y: (h + 1, torch.rand_like(y)), x[0] * 0, x)[1], X[:60].view(20, 3)
    )
    assert len(compiled(X[:60].view(20, 3)).unique()) == 60
    assert compiled.verify(X[:60].view(20, 3))


def test_a_call_that_starts_again_for_more_memory_keeps_its_numbers():
    compiled = seeded(lambda x: (torch.rand_like(x) < 0.5).nonzero(), X)
    first = compiled(X)
    compiled.seed(0)
    assert torch.equal(compiled(X), first)


def test_compiling_and_verifying_leave_the_generator_alone():
    model = Model(lambda m, x: m.total.add_(noisy(x)[0]) * 1, total=torch.ones(50))
    before, compiled = torch.get_rng_state(), stepwell.compile(model, X[:50])
    assert_stages_parse_back(compiled)
    assert compiled.verify(X[:50])
    assert torch.equal(torch.get_rng_state(), before)


def test_fixed_noise_from_a_seed_in_the_model_is_refused():
    def function(x):
        torch.manual_seed(3)
        return x + torch.rand(4)

    with pytest.raises(CompileError, match="seeds PyTorch's generator"):
        stepwell.compile(function, X[:4])
    assert torch.initial_seed() == 0
    with pytest.raises(CompileError):
        stepwell.compile(lambda x: torch.rand(4, generator=torch.Generator().manual_seed(3)), X[:4])


def test_noise_that_the_first_call_keeps_is_refused():
    def body(m, x):
        if not hasattr(m, "noise"):
            m.noise = torch.randn(4)
        return x + m.noise

    with pytest.raises(CompileError, match="changes noise"):
        stepwell.compile(Model(body), X[:4])


def test_paths_that_differ_only_in_what_they_draw_again():
    def function(x):
        first = torch.rand(3)
        return first - (torch.rand(3) if x.shape[0] > 1 else first)

    compiled = stepwell.compile(function, X[:4], None, [{0: "n"}])
    assert compiled(X[:2]).all() and not compiled(X[:1]).any()


def test_weights_that_are_no_distribution_are_refused():
    compiled = stepwell.compile(lambda p: p.multinomial(1), WEIGHTS)
    for weights in (WEIGHTS * 0, WEIGHTS - 1, WEIGHTS / 0):
        with pytest.raises(InputError, match="multinomial needs"):
            compiled(weights)


def test_through_torch_compile():
    compiled = torch.compile(noisy, backend="stepwell")
    assert_uniform(NORMAL(first := compiled(X)[0]))
    assert not torch.equal(compiled(X)[0], first)
