"""The pool by itself, with Python functions as its kernels."""

import ctypes
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from stepwell.abi import PARALLEL
from stepwell.runtime.threads import pool

WORD = ctypes.c_int64
Kernel = ctypes.CFUNCTYPE(None, WORD, WORD, WORD)
PATIENCE = 60


def parallel(kernel, tasks, threads, grain=1):
    entry = ctypes.CFUNCTYPE(None, Kernel, WORD, WORD, WORD, WORD)(pool.entries()[PARALLEL])
    entry(Kernel(lambda begin, end, _: kernel(range(begin, end))), 0, tasks, grain, threads)


def test_each_task_runs_once_with_more_callers_than_slots():
    def job(seed):
        draw, done = random.Random(seed), []
        tasks = draw.choice([0, 1, 2, 7, 64, 1000])
        parallel(done.extend, tasks, draw.choice([1, 2, 3, 8, 70]), draw.choice([1, 1, 5]))
        return sorted(done) == list(range(tasks))

    with ThreadPoolExecutor(40) as callers:
        assert all(callers.map(job, range(400)))


def test_a_task_may_post_a_job():
    done = []

    def outer(tasks):
        for task in tasks:
            parallel(lambda inner: done.extend((task, x) for x in inner), 9, threads=4)

    parallel(outer, 6, threads=4)
    assert Counter(done) == {(task, x): 1 for task in range(6) for x in range(9)}


def test_two_callers_have_workers_at_the_same_time():
    """All four tasks must be running at once, or they wait in vain."""
    together, met = threading.Barrier(4, timeout=PATIENCE), []

    def call(_):
        parallel(lambda tasks: met.append(together.wait()), 2, threads=3)

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(call, range(2)))
    assert sorted(met) == [0, 1, 2, 3]


def test_sleeping_workers_all_wake_and_no_more_join_than_were_asked_for():
    for threads in (9, 9, 3):
        together, met, seen = threading.Barrier(threads, timeout=PATIENCE), [], set()
        threading.Event().wait(0.05)
        parallel(lambda tasks: met.append(together.wait()), threads, threads)
        parallel(lambda tasks: seen.add(threading.get_native_id()), 1000, threads)
        assert len(met) == threads >= len(seen)
