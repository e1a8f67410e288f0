"""Runs random programs and modules against eager PyTorch, and loads damaged files.

It shrinks each failure.
"""

import argparse
import gc
import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from drawing import draw
from isolation import Isolated
from module_verdicts import judge_module
from modules import draw_module, shrink_module
from mutations import judge_file, mutant, shrink_file
from shrinking import shrink
from verdicts import FAULTS, Verdict, judge

from stepwell.runtime.threads.quotas import usable_cores

REPORTS = 50


@dataclass(frozen=True)
class Campaign:
    draw: Callable[[int], Any]
    judge: Isolated[Any]
    shrink: Callable[[Any, Callable[[Any], bool]], Any]


CAMPAIGNS = {
    "programs": Campaign(draw, Isolated(judge), shrink),
    "modules": Campaign(draw_module, Isolated(judge_module), shrink_module),
    "files": Campaign(mutant, Isolated(judge_file), shrink_file),
}


def try_seed(name: str, seed: int) -> Verdict:
    campaign = CAMPAIGNS[name]
    verdict = campaign.judge(case := campaign.draw(seed))
    if verdict.outcome in ("wrong", "crash"):  # each try at a hang would take minutes
        case = campaign.shrink(case, lambda x: campaign.judge(x).outcome == verdict.outcome)
        again = campaign.judge(case)
        verdict = again if again.is_fault else verdict
    return Verdict(verdict.outcome, f"{verdict.detail}\n{case}")


def run(name: str, seeds: range, jobs: int, shows_refusals: bool) -> int:
    """Returns the number of faults."""
    counts = Counter[str]()
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for seed, verdict in zip(seeds, pool.imap(partial(try_seed, name), seeds), strict=True):
            counts[verdict.outcome] += 1
            if verdict.is_fault or (shows_refusals and "refused" in verdict.outcome):
                print(f"\n== {seed}: {verdict.outcome}: {verdict.detail}", flush=True)
            if seed == seeds[-1] or counts.total() % max(len(seeds) // REPORTS, 100) == 0:
                listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
                print(f"{counts.total()} of {len(seeds)} {name}: {listed}", flush=True)
    return sum(counts[fault] for fault in FAULTS)


def seed_range(text: str) -> range:
    return range(*map(int, text.split(":")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count in (("programs", "10000"), ("modules", "10000"), ("files", "100000")):
        help = f"the seeds, by default the first {count}"
        parser.add_argument(
            f"--{name}", type=seed_range, default=count, metavar="[FIRST:]END", help=help
        )
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--refusals", action="store_true", help="show these too")
    options = parser.parse_args()

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    mutant(0)  # it compiles, so that no child has to import and set up the compiler
    gc.freeze()
    gc.set_threshold(50_000)
    faults = [run(x, getattr(options, x), options.jobs, options.refusals) for x in CAMPAIGNS]
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
