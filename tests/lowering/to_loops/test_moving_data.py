"""The schedules that move data: bags, scatters, checks, transposes, pieces of rows and scans."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, check, count_kernels, in_sweep

import stepwell

r = torch.randn
DTYPES = [torch.float32, *map(in_sweep, [torch.float64, torch.bfloat16, torch.int64, torch.bool])]
WIDTHS = pytest.mark.parametrize(
    "target", ["x86-64-v4", *map(in_sweep, ["x86-64-v2", "x86-64-v3", "aarch64"])], indirect=True
)


def ids(limit, *shape):
    return torch.randint(limit, shape)


def with_specials(x):
    chosen = torch.tensor([NAN, INF, -INF])[ids(3, *x.shape)]
    return torch.where(torch.rand(x.shape) < 0.03, chosen, x)


def assert_same(compiled, model, *inputs):
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0, equal_nan=True)


@WIDTHS
@pytest.mark.parametrize("features", [19, *map(in_sweep, [1, 3, 32, 83])])
def test_bags(features, target):
    def bags(table, indices, offsets, weights):
        modes = [
            F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=padding)
            for mode in ("sum", "mean", "max")
            for padding in (None, 2)
        ]
        return modes, F.embedding_bag(
            indices, table, offsets, mode="sum", per_sample_weights=weights
        )

    def inputs(count, bags):
        offsets = F.pad(ids(count + 1, bags - 1).sort().values, (1, 0))
        return with_specials(r(7, features)), ids(7, count), offsets, r(count)

    shapes = [{}, {0: "count"}, {0: "bags"}, {0: "count"}]
    compiled = stepwell.compile(bags, inputs(20, 5), None, shapes, target=target)
    for sizes in [(1, 1), (3, 40), (90, 2), (300, 70)]:
        assert_matches(compiled, bags, *inputs(*sizes))
    assert "kernel.scatter" not in compiled.stages["plan-memory"]


def test_bags_of_equal_length_store_no_rows():
    compiled = check(lambda table, i: F.embedding_bag(i, table), r(50, 32), ids(50, 9, 4).int())
    assert compiled.stages["plan-memory"].count("-> f32") == 1


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 3, 2], [0, 2, 6]])
def test_bad_offsets_are_refused(offsets):
    table, indices = r(7, 4), ids(7, 5)
    compiled = stepwell.compile(lambda *x: F.embedding_bag(*x), (indices, table, torch.arange(3)))
    with pytest.raises(stepwell.InputError, match="offsets that rise from 0"):
        compiled(indices, table, torch.tensor(offsets))


@WIDTHS
@pytest.mark.parametrize("dtype", [torch.float32, in_sweep(torch.int64), in_sweep(torch.bool)])
def test_scatters_keep_their_order_on_any_threads(dtype, target):
    def scatters(x, rows, index, values):
        return (
            x.index_add(0, rows, values),
            x.index_copy(0, rows, values),
            x.scatter_reduce(0, rows[:, None].expand_as(values), values, "amax"),
            x.scatter_add(0, index, values),
            x.T.scatter_add(1, index.T, values.T),
        )

    def inputs(rows, updates, columns):
        x, values = (with_specials(r(n, columns)) for n in (rows, updates))
        if not dtype.is_floating_point:
            x, values = (y.nan_to_num(0, 0, 0).to(dtype) for y in (x, values))
        return x, ids(rows, updates), ids(rows, updates, columns), values

    shapes = [{0: "r", 1: "c"}, {0: "n"}, {0: "n", 1: "c"}, {0: "n", 1: "c"}]
    compiled = stepwell.compile(scatters, inputs(5, 7, 9), None, shapes, 5, target=target)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on more, PyTorch leaves it open which of two copies wins
    try:
        for sizes in [(1, 1, 1), (2, 1500, 150), (301, 1100, 199)]:
            assert_same(compiled, scatters, *inputs(*sizes))
    finally:
        torch.set_num_threads(threads)


def test_the_first_bad_index_is_named():
    x, index = r(9), ids(9, 70_001)
    compiled = check(lambda x, i: x[i], x, index, threads=3)
    for place, bad in [(70_000, 771), (2047, -553), (0, 9999)]:
        index[place] = bad
        with pytest.raises(stepwell.InputError, match=str(bad)):
            compiled(x, index)


@WIDTHS
@pytest.mark.parametrize("dtype", DTYPES)
def test_transposes(dtype, target):
    def turned(x, y):
        return x.mT.contiguous(), torch.maximum(x.permute(2, 0, 1), y), x.mT.flatten(1)

    def inputs(n, rows, columns):
        return ((4 * r(shape)).to(dtype) for shape in [(n, rows, columns), (columns, n, rows)])

    shapes = [{0: "n", 1: "r", 2: "c"}, {0: "c", 1: "n", 2: "r"}]
    compiled = stepwell.compile(turned, (*inputs(2, 3, 4),), None, shapes, target=target)
    assert compiled.stages["select-schedules"].count("schedule transpose") == 3
    for sizes in [(1, 1, 1), (2, 64, 16), (3, 67, 131)]:
        assert_same(compiled, turned, *inputs(*sizes))
    assert_same(check(turned, *inputs(2, 3, 70), target=target), turned, *inputs(2, 3, 70))


def in_pieces(x):
    return (
        *(F.pad(x, (5, 2, 1, 2), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (-2, 3), "reflect"),
        x.roll((1, -3), (1, 2)),
        torch.cat([x, x[..., :1], -x], -1),
    )


@WIDTHS
def test_rows_in_pieces(target):
    check(in_pieces, r(2, 3, 2100), target=target)
    shapes = [{2: torch.export.Dim("n", min=6)}]
    compiled = stepwell.compile(in_pieces, r(2, 3, 9), None, shapes, target=target)
    for length in (6, 37, 2047, 4100):
        assert_same(compiled, in_pieces, r(2, 3, length))


@WIDTHS
@pytest.mark.parametrize("dtype", DTYPES)
def test_short_strides_need_no_gather(dtype, target):
    def strided(x):
        return x.flip(0), *(x[step - 1 :: step].clone() for step in (2, 3, 4))

    compiled = check(strided, (4 * r(192)).to(dtype), target=target)
    assert "native.gather" not in compiled.stages["lower-to-loops"]


@WIDTHS
def test_rows_in_equal_runs_and_parts_of_outer_axes(target):
    def joined(x):
        return x.transpose(0, 1).flatten(1), x.repeat(1, 1, 11), torch.stack([x, x.flip(1), -x], 1)

    compiled = check(joined, r(61, 2, 40), target=target)
    assert "native.gather" not in compiled.stages["lower-to-loops"]


def test_windows_read_a_copy_of_a_reflection():
    compiled = check(lambda x: F.avg_pool1d(F.pad(x, (2, 2), "reflect"), 3, 1), r(2, 3, 50))
    assert count_kernels(compiled) == 2


@pytest.mark.sweep
@WIDTHS
def test_scans_along_any_axis(target):
    def scans(x):
        return x.cumsum(0), x.cumprod(1), x.cummax(1), x.logcumsumexp(0), (x > 0).cumsum(1)

    compiled = stepwell.compile(scans, r(3, 4, 5), None, [{1: "m", 2: "n"}], target=target)
    for shape in [(3, 1, 1), (3, 7, 83)]:
        assert_matches(compiled, scans, r(shape))
