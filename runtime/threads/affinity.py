"""The cores that this process may run on, also when OpenMP has bound the calling thread.

With `OMP_PROC_BIND`, OpenMP binds the main thread to the first of its places, and every new thread
inherits that. It is meant for OpenMP's own threads, and is no limit on the process.
"""

import ctypes
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
# GNU's, Intel's and LLVM's. A wheel that brings its own adds a digest to the name.
_OPENMP_LIBRARY = re.compile(r"/lib[gi]?omp5?(-\w+)?\.so[.\d]*$")


@dataclass(frozen=True)
class Binding:
    first_place: frozenset[int]
    all_places: frozenset[int]


def allowed_cores() -> frozenset[int]:
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    own, binding = frozenset(os.sched_getaffinity(0)), openmp_binding()
    return binding.all_places if binding and binding.first_place == own else own


def openmp_binding() -> Binding | None:
    if not hasattr(os, "sched_getaffinity") or not any(x in os.environ for x in _BINDING_VARIABLES):
        return None
    return _binding_seen_from(frozenset(os.sched_getaffinity(0)))


@lru_cache
def _binding_seen_from(own_cores: frozenset[int]) -> Binding | None:
    """The binding of the loaded OpenMP library, cached by the calling thread's cores.

    A library that binds this thread later changes its cores, and is then looked for again.
    Of several libraries, only the first to start has seen all the cores.
    """
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        files = {line.split(maxsplit=5)[-1] for line in lines if "omp" in line}
        bindings = map(_binding_of, filter(_OPENMP_LIBRARY.search, files))
        return max(filter(None, bindings), key=lambda x: len(x.all_places), default=None)
    return None


def _binding_of(file: str) -> Binding | None:
    own, places = os.sched_getaffinity(0), list[frozenset[int]]()
    with suppress(AttributeError, OSError):  # OpenMP has had places since 4.5
        library = ctypes.CDLL(file, os.RTLD_NOLOAD)
        for place in range(library.omp_get_num_places()):
            cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, cores)
            places.append(frozenset(cores))
    if os.sched_getaffinity(0) != own:  # Intel's and LLVM's bind the thread that first calls them
        os.sched_setaffinity(0, own)
    return Binding(places[0], frozenset[int]().union(*places)) if places else None
