import gc
import linecache
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from llvmlite.binding import NewPassManager
from numpy.lib.stride_tricks import as_strided
from support import assert_equal_to_rounding

import stepwell
from stepwell import CompileError, InputError
from stepwell.runtime import memory
from stepwell.runtime.call.workspace import RECENT_CALLS, SMALL_ARENA_BYTES

N = [{0: "n"}]


def test_calls_loads_and_errors_leave_nothing_behind(server):
    server("""
        def work(rounds):
            for n in range(rounds):
                f = stepwell.load("layers.stepwell", threads=2)
                for _ in range(200):
                    f(x[:1])
                assert is_right(f)
                try:
                    f(x[:, :5])
                except stepwell.InputError:
                    pass
            return status("VmRSS"), status("Threads"), len(os.listdir("/proc/self/fd"))

        (kibibytes, *counts), (later, *later_counts) = work(30), work(200)
        assert later - kibibytes < 1024 and later_counts == counts
    """)


def test_a_dropped_function_frees_its_code_and_its_weights(layers):
    compiled = stepwell.compile(layers, x := torch.randn(3, 96))
    compiled(x)
    parts = compiled._library, compiled._program.weights, compiled._idle[0], compiled._record
    left = list(map(weakref.ref, parts))
    del compiled, parts
    gc.collect()
    assert [part() for part in left] == [None] * 4


@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[x > 0]], ids=["known", "from data"])
def test_a_large_arena_stays_only_while_calls_need_it(pick):
    def model(x):
        return ((y := pick(x))[:, None] * y).cumsum(0).sum(0)

    def large_arenas_after(*sizes):
        for n in sizes:
            assert compiled(np.ones(n, "f"))[0] == n * (n + 1) // 2
        return sum(len(x.arena) > SMALL_ARENA_BYTES for x in compiled._idle)

    compiled = stepwell.compile(model, torch.ones(3), dynamic_shapes=N)
    assert large_arenas_after(3, 3000) == 0
    assert large_arenas_after(3000) == 1
    other_threads = compiled._new_workspace(compiled._lay_out(((3,),)))
    other_threads.make_room(2 * SMALL_ARENA_BYTES)
    compiled._idle.insert(0, other_threads)
    assert large_arenas_after(*[3] * (RECENT_CALLS - 1)) == 2
    assert large_arenas_after(3) == 0


def test_export_leaves_no_generated_source_behind(layers):
    def sources():
        stepwell.compile(layers, torch.randn(3, 96))
        gc.collect()
        return sum(name.startswith("<eval_with_key>") for name in linecache.cache)

    assert sources() >= sources()


def test_llvm_frees_its_passes():
    with patch.object(NewPassManager, "_dispose", autospec=True) as dispose:
        stepwell.compile(torch.relu, torch.ones(3))
    dispose.assert_called_once()


def fourth_power(x):
    return x[:, None, None, None] * x[:, None, None] * x[:, None] * x


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (fourth_power, [1 << 16, 1 << 15, 5000]),
        (lambda x: fourth_power(x).cumsum(0).amax(), [1 << 16, (1 << 16) + 1, 1 << 15, 5000]),
        (lambda x: fourth_power(x).sum(), [1 << 16, 1 << 20]),
    ],
)
def test_sizes_that_overflow_or_cannot_be_allocated(model, sizes):
    compiled = stepwell.compile(model, small := torch.rand(3), dynamic_shapes=N)
    for n in sizes:
        why = "its sizes overflow" if n >= 1 << 15 else "[\\d,]+ bytes are needed"
        with pytest.raises(InputError, match=rf"not enough memory for a call on x \[{n}\]: {why}"):
            compiled(torch.ones(n))
    assert_equal_to_rounding(compiled(small), model(small))


def test_fixed_sizes_that_overflow():
    def model(x):
        wide = (x.expand(1 << 30, 1) + torch.arange((1 << 30) + 1)).sin()
        return wide.sum(0).amax() + wide.sum(1).amax()

    with pytest.raises(CompileError, match="overflow 64 bits"):
        stepwell.compile(model, torch.ones(1))


def test_a_slice_to_the_largest_integer_is_no_overflow():
    def model(x):
        return x[2 : 2**63 - 1, None] * x[: 10**15] * x[-(10**18) :, None, None]

    compiled = stepwell.compile(model, torch.rand(5), dynamic_shapes=N)
    assert_equal_to_rounding(compiled(x := torch.rand(9)), model(x))


def test_an_expanded_input_too_large_to_copy():
    compiled = stepwell.compile(lambda x: x.sum(), torch.ones(3), dynamic_shapes=N)
    with pytest.raises(MemoryError, match="not enough memory"):
        compiled(torch.ones(1).expand(1 << 50))


def test_what_the_control_group_would_kill_is_refused():
    compiled = stepwell.compile(lambda x: (x[:, None] * x).cumsum(0).amax(), torch.ones(3), None, N)
    with patch.object(memory, "usable_bytes", lambda: 100 << 20):
        with pytest.raises(InputError, match="this process may use 104,857,600"):
            compiled(torch.ones(6000))
        assert compiled(torch.ones(3000)) == 3000


def test_under_a_memory_cap(server):
    def square(x):
        return (x[:, None] * x).cumsum(0)

    models = {
        "arena": lambda x: square(x).amax(),
        "output": square,
        "found": lambda x: square(x[x > 0]).sum(0),
    }
    script = """
        import resource

        functions = [stepwell.load(f"{x}.stepwell") for x in ("arena", "output", "found")]
        resource.setrlimit(resource.RLIMIT_AS, ((status("VmSize") << 10) + (200 << 20),) * 2)
        for f in functions:
            try:
                f(np.ones(10_000, "f"))
            except stepwell.InputError as error:
                print(str(error).partition(":")[0])
            print(f(np.ones(100, "f")).max())
        print(is_right(stepwell.load("layers.stepwell", threads=64)))  # not all workers can start
    """
    functions = {name: stepwell.compile(f, torch.ones(3), None, N) for name, f in models.items()}
    refusal = "There is not enough memory for a call on x [10000]"
    expected = [refusal, "100.0", refusal, "100.0", refusal, "5050.0", "True"]
    assert server(script, **functions).splitlines() == expected


def unaligned(array, by):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + by), by)
    copy[...] = array
    return copy


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64])
def test_inputs_that_lie_oddly(dtype, tmp_path):
    def model(a, b):
        return a + b, a.float() @ b.float().T, F.pad(a, (1, 2)).amax(1), b.t().contiguous()

    flat = np.random.default_rng(0).integers(-9, 9, 3000).astype(dtype)
    plain, step = flat[: 19 * 37].reshape(19, 37), flat.itemsize
    plain.tofile(tmp_path / "plain")
    forms = [
        *(unaligned(plain, by) for by in (1, step, 3 * step)),
        torch.frombuffer(
            bytearray(1) + plain.tobytes(), dtype=torch.tensor(plain).dtype, offset=1
        ).view(19, 37),
        np.memmap(tmp_path / "plain", dtype, "r", shape=plain.shape),
        np.frombuffer(plain.tobytes(), dtype).reshape(plain.shape),
        np.broadcast_to(flat[:37], plain.shape),
        torch.tensor(flat[:19, None]).expand(19, 37),
        as_strided(flat, plain.shape, (2 * step, step)),
        plain[::-1, ::-1],
        flat[5 : 5 + plain.size].reshape(plain.shape),
        plain,
    ]
    compiled, untouched = stepwell.compile(model, (plain, plain.copy())), flat.copy()
    for form in forms:
        for pair in ((form, plain), (form, form)):
            expected = model(*(torch.tensor(np.asarray(x).copy()) for x in pair))
            assert all(map(np.array_equal, compiled(*pair), expected))
    assert np.array_equal(flat, untouched)


def test_an_unaligned_input_is_written():
    compiled = stepwell.compile(lambda x: x.mul_(2).sum(), np.ones(37, "f"))
    assert compiled(x := unaligned(np.arange(37, dtype="f"), 1)) == 36 * 37
    assert np.array_equal(x, 2 * np.arange(37))


def test_a_written_input_whose_windows_overlap_is_refused():
    compiled = stepwell.compile(lambda x: x.add_(1).sum(), torch.ones(5, 3))
    with pytest.raises(InputError, match="elements share memory"):
        compiled(torch.zeros(7).unfold(0, 3, 1))
    assert compiled((interleaved := torch.zeros(30)).as_strided((5, 3), (3, 4))) == 15
    assert interleaved.sum() == 15
