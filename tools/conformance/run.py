"""Runs the samples of PyTorch's OpInfo database through Stepwell.

Verdicts are saved as they come, and a later run of the same code goes on from there.
"""

import argparse
import hashlib
import json
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from judge import Verdict, judge
from report import summary, write_page
from samples import DTYPES, ENTRIES
from tqdm import tqdm

from stepwell.runtime.threads.quotas import usable_cores

ROOT = Path(__file__).parents[2]


def journal_for(options: argparse.Namespace) -> Path:
    """Its name changes with the code, so that no verdict outlives what it was about."""
    digest = hashlib.sha256(f"{torch.__version__} {options.samples} {options.seed}".encode())
    folders = "compiler", "dialects", "lowering", "runtime", "conformance"
    for file in sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        digest.update(b"" if file.name == "report.py" else file.read_bytes())
    return options.journals / f"{digest.hexdigest()[:16]}.jsonl"


def read_journal(path: Path) -> dict[tuple[str, str], Verdict]:
    lines = path.read_text().splitlines() if path.exists() else []
    verdicts = (Verdict(**json.loads(line)) for line in lines if line.endswith("}}"))
    return {(verdict.entry, verdict.dtype): verdict for verdict in verdicts}


def serve(connection: Connection) -> None:
    torch.set_num_threads(1)
    while True:
        connection.send(judge(*connection.recv()))


def in_workers(jobs: Sequence[tuple[Any, ...]], count: int) -> Iterator[Verdict]:
    """A worker that dies is replaced, and its job counts as a crash."""
    waiting, busy = list(reversed(jobs)), {}

    def give_work(connection: Any = None) -> None:
        if waiting and connection is None:
            connection, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
            theirs.close()
        if waiting:
            busy[connection] = waiting.pop()
            connection.send(busy[connection])

    for _ in range(count):
        give_work()
    while busy:
        connection: Any = wait(list(busy))[0]
        job = busy.pop(connection)
        try:
            yield connection.recv()
        except EOFError:
            connection = None
            yield Verdict(*job[:2], {"crash": 1}, {"crash": "the process died"})
        give_work(connection)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help="names or patterns, such as 'linalg.*'")
    parser.add_argument(
        "--samples", type=int, default=12, help="for each entry and dtype; 0 is all"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=DTYPES,
        choices=[*DTYPES, "float64", "float16", "bfloat16", "int8", "int16", "int32", "uint8"],
    )
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--journals", type=Path, default=ROOT / "build" / "conformance")
    options = parser.parse_args()
    if options.samples < 0 or options.workers < 1:
        parser.error("--samples must be 0 or more, and --workers 1 or more")
    for pattern in options.entries:
        if not any(fnmatchcase(entry, pattern) for entry in ENTRIES):
            parser.error(f"no entry is called {pattern}")
    entries = [e for e in ENTRIES if any(fnmatchcase(e, p) for p in options.entries or ["*"])]
    wanted = [(entry, dtype) for dtype in options.dtypes for entry in entries]

    journal = journal_for(options)
    journal.parent.mkdir(parents=True, exist_ok=True)
    done = read_journal(journal)
    jobs = [(*key, options.samples or None, options.seed) for key in wanted if key not in done]
    with journal.open("a") as file:
        verdicts = in_workers(jobs, options.workers)
        for verdict in tqdm(verdicts, total=len(wanted), initial=len(wanted) - len(jobs)):
            done[verdict.entry, verdict.dtype] = verdict
            print(f"\n{json.dumps(asdict(verdict))}", end="", file=file, flush=True)

    results = [done[key] for key in wanted]
    print(summary(results))
    if not options.entries and options.dtypes == DTYPES:
        write_page(ROOT / "docs" / "operators.md", results, options.samples, options.seed)
    return any(verdict.outcome in ("wrong", "crash") for verdict in results)


if __name__ == "__main__":
    sys.exit(main())
