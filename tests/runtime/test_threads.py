import ctypes
import ctypes.util
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Model, check

import stepwell

ROWS = [{0: "rows"}]


def test_results_do_not_depend_on_the_number_of_threads(layers):
    x = torch.randn(333, 96)
    alone = check(layers, x, threads=1)(x)
    for threads in (2, 3, 7):
        compiled = stepwell.compile(layers, x, threads=threads)
        assert all(torch.equal(compiled(x), alone) for _ in range(50))


def test_calls_from_16_threads_at_once(layers):
    compiled = check(layers, torch.randn(5, 96), dynamic_shapes=ROWS, threads=2)
    inputs = [torch.randn(rows, 96) for rows in range(1, 400, 7)]
    expected = list(map(compiled, inputs))
    with ThreadPoolExecutor(16) as pool:
        assert all(map(torch.equal, pool.map(compiled, inputs * 20), expected * 20))


def test_16_threads_take_turns_with_state():
    model = Model(lambda m, x: m.calls.add_(x).aminmax(), calls=torch.zeros(100_000))
    compiled = stepwell.compile(model, one := torch.ones(1), threads=2)
    with ThreadPoolExecutor(16) as pool:
        seen = [(int(low), int(high)) for low, high in pool.map(compiled, [one] * 400)]
    assert sorted(seen) == [(n, n) for n in range(1, 401)]


def test_many_functions_share_one_pool(server):
    server("""
        from concurrent.futures import ThreadPoolExecutor

        before = tasks()
        functions = [stepwell.load("layers.stepwell", threads=1 + n % 4) for n in range(40)]
        assert tasks() == before
        assert all(map(is_right, functions)) and len(tasks() - before) == 3
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(is_right, functions * 20))
            assert len(tasks() - before) == 3 + len(pool._threads)
    """)


def test_idle_workers_never_run(server):
    server("""
        def turns(task):
            lines = (task / "status").read_text().splitlines()
            return [line for line in lines if line.startswith("State") or "ctxt" in line]

        f, before = stepwell.load("layers.stepwell", threads=3), tasks()
        assert is_right(f) and len(workers := tasks() - before) == 2
        while True:
            first = list(map(turns, workers))
            time.sleep(0.1)
            if first == list(map(turns, workers)) and all("sleeping" in x[0] for x in first):
                break
        time.sleep(1)
        assert list(map(turns, workers)) == first
        assert is_right(f)
    """)


def test_under_an_affinity_of_one_core(server):
    server("""
        early = stepwell.load("layers.stepwell", threads=8)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before, f = tasks(), stepwell.load("layers.stepwell")
        assert is_right(f) and tasks() == before
        assert all(is_right(early) for _ in range(200))
    """)


def test_openmps_binding_of_the_caller_does_not_reach_the_workers(server):
    server("""
        def cores_of_new_workers(f):
            before = tasks()
            assert is_right(f)
            return [os.sched_getaffinity(int(task.name)) for task in tasks() - before]

        def pinned_elsewhere():
            os.sched_setaffinity(0, last := {max(cores)})
            return cores_of_new_workers(early) == [last]

        cores, early = os.sched_getaffinity(0), stepwell.load("layers.stepwell", threads=2)
        usual = stepwell.load("layers.stepwell")._threads
        os.environ["OMP_PROC_BIND"] = "true"
        import torch

        assert os.sched_getaffinity(0) == {min(cores)}
        assert cores_of_new_workers(early) == [cores]
        assert stepwell.load("layers.stepwell")._threads == usual
        assert os.sched_getaffinity(0) == {min(cores)}
        in_a_child(pinned_elsewhere)
    """)


def test_a_worker_that_the_system_refused_is_started_later(server):
    server("""
        import resource

        f, before = stepwell.load("layers.stepwell", threads=3), tasks()
        f(x[:1])
        usual = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, ((status("VmSize") << 10) + (4 << 20), usual[1]))
        assert is_right(f) and tasks() == before
        resource.setrlimit(resource.RLIMIT_AS, usual)
        time.sleep(0.002)
        assert is_right(f) and len(tasks() - before) == 2
    """)


def test_the_callers_stack_may_be_small(server):
    x = torch.randn(1, 2, 600, 512)
    attention = check(F.scaled_dot_product_attention, x, x, x)
    script = """
        f, results = stepwell.load("attention.stepwell"), []
        q = np.random.default_rng(0).normal(size=(1, 2, 600, 512)).astype("f")
        threading.stack_size(64 << 10)
        (small := threading.Thread(target=lambda: results.append(f(q, q, q)))).start()
        small.join()
        assert np.array_equal(results[0], f(q, q, q))
    """
    server(script, attention=attention)


def test_beside_the_threads_of_pytorch(server):
    server("""
        import torch

        torch.set_num_threads(4)
        f, a, wrong = stepwell.load("layers.stepwell", threads=4), torch.ones(300, 300), []
        for_ever(lambda: is_right(f) or wrong.append(1))
        for _ in range(100):
            assert (a @ a == 300).all() and is_right(f)
        assert not wrong and torch.get_num_threads() == 4
    """)


def test_a_forked_child_starts_workers_of_its_own(server):
    server("""
        def child():
            assert is_right(f) and len(tasks()) == 3
            in_a_child(lambda: is_right(f))
            return is_right(f)

        f = stepwell.load("layers.stepwell", threads=3)
        assert is_right(f)
        in_a_child(child)
        assert is_right(f)
    """)


def test_a_fork_while_other_threads_call_and_load(server):
    server("""
        import warnings

        def child():
            low, high = counter(x)
            return low == high and is_right(f) and is_right(stepwell.load("layers.stepwell"))

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        f, counter = (stepwell.load(f"{x}.stepwell", threads=3) for x in ("layers", "counter"))
        for work in (lambda: f(x), lambda: counter(x), lambda: stepwell.load("layers.stepwell")):
            for_ever(work)
        for _ in range(30):
            time.sleep(0.005)
            in_a_child(child)
    """)


def test_a_fork_while_another_thread_compiles(server):
    server("""
        import torch, warnings

        def compiles():
            return stepwell.compile(torch.neg, x, cache=False)(x)[0, 0] == -x[0, 0]

        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(1)
        assert compiles()
        for pause in (0.02, 0.1, 0.2):
            (compiling := threading.Thread(target=compiles)).start()
            time.sleep(pause)
            in_a_child(compiles)
            compiling.join()
    """)


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "del f, counter", "time.sleep(0.1)"])
def test_the_process_ends_in_the_middle_of_calls(server, ending):
    script = f"""
        f, counter = (stepwell.load(f"{{x}}.stepwell", threads=4) for x in ("layers", "counter"))
        for function in (f, f, counter, counter):
            for_ever(lambda function=function: function(x))
        print(is_right(f))
        {ending}
    """
    assert [server(script) for _ in range(2)] == ["True\n"] * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it knows the modes of x86")
@pytest.mark.parametrize("flushes", [True, False])
def test_the_floating_point_mode_is_kept_and_all_threads_agree(flushes):
    def environment():
        libm.fegetenv(words := (ctypes.c_uint32 * 8)())
        return words[0] & 0xFFFF, words[7]  # the control word of the x87, and MXCSR

    libm, upward, invalid_and_overflow = ctypes.CDLL(ctypes.util.find_library("m")), 0x800, 0x9
    x = np.linspace(-1, 1, 300_000, dtype="f")
    compiled = stepwell.compile(lambda x: (x * 1e-39, x.exp() / 3, (x * 200).exp()), x, threads=3)
    tiny, *usual = compiled(x)
    try:
        torch.set_flush_denormal(flushes)
        libm.fesetround(upward)
        libm.feenableexcept(invalid_and_overflow)
        libm.feclearexcept(0x3F)
        before, results, after = environment(), [compiled(x) for _ in range(20)], environment()
    finally:
        libm.fedisableexcept(invalid_and_overflow)
        libm.fesetround(0)
        torch.set_flush_denormal(False)
    assert after == before
    assert np.count_nonzero(tiny) > 299_000
    for result in results:
        assert np.array_equal(result[0], tiny * (not flushes))
        assert np.array_equal(result[1], usual[0])
    assert np.array_equal(compiled(x)[0], tiny)
