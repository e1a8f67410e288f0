"""One engine on one job, in a process of its own. Each line that it reads starts a run."""

import json
import os
import sys
import time
from importlib import import_module

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    module, job, *arguments = json.loads(sys.argv[1])
    work = getattr(import_module(module), job)(*arguments)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = work()
        print(json.dumps([time.perf_counter() - start, result]), file=answers, flush=True)
