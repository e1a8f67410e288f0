"""Sums the verdicts up, for the terminal and for docs/operators.md."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from judge import OUTCOMES, Verdict

from stepwell.lowering.to_kernel.operators import LOWERINGS

MEANINGS = {
    "matching": "Every sample is within the tolerance",
    "rounding": "Outside it, but inside it against float64, or within twice eager's error there",
    "refused": "A sample gets a `CompileError`",
    "wrong": "A sample differs in any other way",
    "crash": "Any other error",
    "not exportable": "`torch.export` or PyTorch's decompositions fail on every sample",
    "out of scope": "A sample is random, or none is real, dense and for the CPU",
}
NOT_COUNTED = "not exportable", "out of scope"


def by_outcome(verdicts: Iterable[Verdict]) -> dict[str, list[Verdict]]:
    """The worst verdict of each entry."""
    worst: dict[str, Verdict] = {}
    for verdict in sorted(verdicts, key=lambda verdict: OUTCOMES.index(verdict.outcome)):
        worst.setdefault(verdict.entry, verdict)
    ordered = sorted(worst.values(), key=lambda verdict: verdict.entry.lower())
    return {name: [v for v in ordered if v.outcome == name] for name in MEANINGS}


def headline(groups: dict[str, list[Verdict]]) -> str:
    counted = sum(len(group) for outcome, group in groups.items() if outcome not in NOT_COUNTED)
    matching = len(groups["matching"])
    return f"{matching} of {counted} exportable entries match ({matching / max(counted, 1):.1%})."


def summary(verdicts: Sequence[Verdict]) -> str:
    groups = by_outcome(verdicts)
    faults = (v for v in verdicts if v.outcome in ("rounding", "wrong", "crash"))
    lines = [f"{v.entry} in {v.dtype}, {v.outcome}: {v.reasons[v.outcome]}" for v in faults]
    lines += [f"{len(group):>4} {outcome}" for outcome, group in groups.items()]
    return "\n".join([*lines, headline(groups)])


def write_page(path: Path, verdicts: Sequence[Verdict], samples: int, seed: int) -> None:
    groups = by_outcome(verdicts)
    counts = sum((Counter(verdict.counts) for verdict in verdicts), Counter())
    rows = (
        f"| {outcome.capitalize()} | {len(group)} | {counts[outcome]:,} | {MEANINGS[outcome]} |"
        for outcome, group in groups.items()
    )
    taken = f"up to {samples} samples, chosen with seed {seed}," if samples else "all samples"
    parts = [
        "# Operators",
        "<!-- Written by `make conformance`. To change it, edit tools/conformance/report.py. -->",
        _wrapped(
            f"Each entry of the OpInfo database of PyTorch {torch.__version__.partition('+')[0]} "
            f"is compiled with {taken} in each of float32, int64 and bool. Every tensor is an "
            "input. The results are compared with eager's at `torch.testing`'s default tolerances. "
            "An entry has the worst outcome of its samples. Of `empty` and its like, only the "
            "shape and the dtype are compared. [usage.md](usage.md#what-compiles) has the limits "
            "that no single operator shows."
        ),
        f"**{headline(groups)}**",
        "\n".join(["| Outcome | Entries | Samples | Meaning |", "|---|---|---|---|", *rows]),
    ]
    for outcome, group in groups.items():
        if group:
            parts += [
                f"## {outcome.capitalize()}",
                _refusals(group) if outcome == "refused" else _names(v.entry for v in group),
            ]
    lowered = sorted(name.removeprefix("aten.") for name in LOWERINGS)
    parts += [
        "## The ops of the `aten` level",
        "All other operators are decomposed into these.",
        _names(lowered),
    ]
    path.write_text("\n\n".join(parts) + "\n")


def listed_as_matching(page: str) -> list[str]:
    return re.findall(r"`(.+?)`", page.partition("## Matching")[2].partition("##")[0])


def _refusals(verdicts: Iterable[Verdict]) -> str:
    entries = defaultdict(list)
    for verdict in verdicts:
        some = " (some samples)" * ("matching" in verdict.counts)
        entries[verdict.reasons["refused"]].append(f"`{verdict.entry}`{some}")
    rows = (f"| {', '.join(names)} | `{reason}` |" for reason, names in entries.items())
    return "\n".join(["| Entries | For |", "|---|---|", *rows])


def _names(names: Iterable[str]) -> str:
    return _wrapped(", ".join(f"`{name}`" for name in names))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)
