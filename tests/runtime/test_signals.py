"""A handler runs in the main thread, as a rule just after a native call and under its lock."""

import textwrap

import pytest

HANDLING = """
import faulthandler, pickle, signal, warnings

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
faulthandler.dump_traceback_later(60, exit=True)
counter, other = (stepwell.load("counter.stepwell") for _ in range(2))

def count(f):
    low, high = f(x)
    assert low == high
    return int(low)

def call_with(handler):
    def signalled(call):
        status = native(call)
        if not handled:
            handled.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return status

    native, handled = counter._enter_now, []
    counter._enter_now = signalled
    counter._take_own_state()
    signal.signal(signal.SIGUSR1, lambda *_: handler())
    assert count(counter) == 1 and handled
"""


@pytest.fixture
def handling(server):
    return lambda script: server(HANDLING + textwrap.dedent(script))


def test_a_handler_may_use_the_function_that_it_interrupts(handling):
    handling("""
        def handler():
            assert count(counter) == 2
            assert count(pickle.loads(pickle.dumps(counter))) == 3
            assert count(counter.fresh()) == 1
            in_a_child(lambda: count(counter) == 3)
            counter.reset()

        call_with(handler)
        assert count(counter) == 1
    """)


def test_a_handler_gets_the_locks_of_a_fork_that_waits_for_it(handling):
    handling("""
        from stepwell.runtime.forks import LINKING

        def fork():
            in_a_child(lambda: count(counter) == 2)

        def handler():
            forking.start()
            while LINKING.acquire(blocking=False):
                LINKING.release()
                time.sleep(0.001)
            other.reset()
            assert count(other.fresh()) == 1
            fork()

        forking = threading.Thread(target=fork)
        call_with(handler)
        forking.join()
    """)


def test_ctrl_c_does_not_make_a_fork_skip_a_lock(handling):
    handling("""
        from stepwell.runtime.forks import LINKING

        def hold():
            with counter._turn:
                holding.set()
                while LINKING.acquire(blocking=False):
                    LINKING.release()
                    time.sleep(0.001)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait()

        def interrupt(*_):
            interrupted.set()
            raise KeyboardInterrupt

        holding, interrupted, ignored = threading.Event(), threading.Event(), []
        sys.unraisablehook = lambda x: ignored.append(x.exc_type)
        signal.signal(signal.SIGINT, interrupt)
        threading.Thread(target=hold).start()
        holding.wait()
        in_a_child(lambda: count(counter) == 1)
        assert ignored == [KeyboardInterrupt]
    """)


def test_workers_leave_signals_to_the_programs_threads(server):
    server("""
        import signal

        f, before = stepwell.load("layers.stepwell", threads=3), tasks()
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
        assert is_right(f) and len(workers := tasks() - before) == 2
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGUSR2}
        for worker in workers:
            while "sleeping" not in (facts := (worker / "status").read_text()):
                time.sleep(0.01)  # a thread that has not begun yet blocks all signals
            mask = int(facts.split("SigBlk:")[1].split()[0], 16)
            blocked = {x.name for x in signal.Signals if mask >> x - 1 & 1}
            assert blocked >= {"SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD", "SIGUSR1", "SIGRTMAX"}
            assert not blocked & {"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE"}
    """)
