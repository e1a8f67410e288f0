import mmap
import os
from unittest.mock import patch

import numpy as np
import pytest

from stepwell.runtime.watch import written_pages
from stepwell.runtime.watch.digests import Digest
from stepwell.runtime.watch.watching import Watch

SIZE = (3 << 20) + 77


@pytest.fixture(params=["as the system allows", "without its help"])
def tracking(request, monkeypatch):
    if request.param == "without its help":
        monkeypatch.setattr(written_pages, "_descriptors", lambda: None)


def watch_of(*arrays):
    return Watch([(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays], threads=2)


def noise(size=SIZE):
    return np.random.default_rng(0).integers(0, 256, size, np.uint8)


@pytest.mark.usefixtures("tracking")
@pytest.mark.parametrize("size", [1, 255, 256, 5000, SIZE])
def test_any_byte_inside_counts_and_none_outside(size):
    around = noise(size + 6)
    watch = watch_of(inside := around[3:-3])
    for place in {0, size - 1, *np.random.default_rng(1).integers(0, size, 20)}:
        inside[place] ^= 1 << place % 8
        assert watch.has_changed() and watch.has_changed()
        inside[place] ^= 1 << place % 8
        around[[2, -3]] += 1
        assert not watch.has_changed()


@pytest.mark.usefixtures("tracking")
def test_changes_that_leave_a_sum_as_it_is():
    watch = watch_of(rows := np.random.default_rng(0).normal(size=(2000, 32)))
    rows[[500, 501]] = rows[[501, 500]]
    assert watch.has_changed()
    watch = watch_of(rows)
    rows[500:502] *= -1
    assert watch.has_changed()


def test_one_watch_does_not_hide_a_write_from_another():
    watches = [watch_of(data := noise()), watch_of(data[100_000:]), watch_of(data)]
    del watches[-1]
    assert [x.has_changed() for x in watches] == [False, False]
    data[2_000_000] += 1
    assert [x.has_changed() for x in [watch_of(data), *watches]] == [False, True, True]


def test_a_write_by_the_system_counts(tmp_path):
    watch = watch_of(data := noise())
    (tmp_path / "zeros").write_bytes(bytes(100))
    with (tmp_path / "zeros").open("rb", buffering=0) as file:
        assert file.readinto(data[1_000_000:]) == 100
    assert watch.has_changed()


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_write_to_a_mapped_file_counts(mode, tmp_path):
    noise().tofile(file := tmp_path / "weights")
    watch = watch_of(data := np.memmap(file, mode=mode))
    stamp = file.stat().st_ctime_ns
    with file.open("r+b") as stream:
        while file.stat().st_ctime_ns == stamp:  # a file's clock may be coarse
            os.pwrite(stream.fileno(), bytes(100), 1_000_000)
    assert data[1_000_000] == 0 and watch.has_changed()


def test_pages_that_were_never_touched_or_are_given_back():
    pages = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    watch = watch_of(data := np.frombuffer(pages, np.uint8))
    data[1 << 20] = 1
    assert watch.has_changed()
    watch = watch_of(data)
    pages.madvise(mmap.MADV_DONTNEED, 1 << 20, mmap.PAGESIZE)
    assert watch.has_changed() == (data[1 << 20] == 0)


def test_pages_are_read_again_only_after_a_write_if_the_system_tells():
    watch = watch_of(data := noise(), other := noise())
    with patch.object(Digest, "has_changed", autospec=True, return_value=False) as read:
        watch.has_changed()
        data[1_000_000] = other[1_000_000]
        watch.has_changed()
        watch.has_changed()
    # Each check reads the ends of the spans.
    assert read.call_count == (3 + 1 if written_pages._descriptors() else 3 * 3)


def test_a_forked_child_watches_its_own_memory_and_writes_to_shared_memory(server):
    server("""
        import mmap
        from stepwell.runtime.watch.watching import Watch

        def child():
            assert not any(x.has_changed() for x in watches)
            own[500_000] = shared[500_000] = 1
            return all(x.has_changed() for x in watches)

        own, shared = np.zeros(1 << 20, "u1"), np.frombuffer(mmap.mmap(-1, 1 << 20), "u1")
        watches = [Watch([(x.ctypes.data, x.ctypes.data + len(x))], 1) for x in (own, shared)]
        in_a_child(child)
        assert [x.has_changed() for x in watches] == [False, True]
        own[600_000] = 1
        assert watches[0].has_changed()
    """)
