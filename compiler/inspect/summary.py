"""A few facts about a compiled function, for a prompt, a notebook and the head of a report."""

import re
from collections import Counter
from dataclasses import dataclass
from html import escape

from ...runtime.call.arrays import describe, dtype_name
from ...runtime.program import Program
from .record import Record
from .tables import printable, table


@dataclass(frozen=True)
class Summary:
    title: str
    facts: list[tuple[str, str]]

    def __str__(self) -> str:
        rows = [("", *fact) for fact in self.facts]
        return f"{printable(self.title)}, compiled by Stepwell\n{table(rows, '<<<')}"

    def as_html(self) -> str:
        left = 'style="text-align: left"'
        rows = (f"<tr><th {left}>{k}</th><td {left}>{escape(v)}</td></tr>" for k, v in self.facts)
        title = f"<p><b>{escape(self.title)}</b>, compiled by Stepwell</p>"
        return f"{title}<table>{''.join(rows)}</table>"


def summarise(program: Program, threads: int, record: Record) -> Summary:
    """Summarises a function from the text of its stages, since parsing would delay a prompt."""
    signature, applied = program.widest_signature, sum(remark.applied for remark in record.remarks)
    inputs = map(describe, signature.inputs)
    sizes = (
        f"{size.name} in {size.least} to {'inf' if size.most is None else size.most}"
        for size in signature.sizes
    )
    first, calls = record.stages["import"].listing, record.kernel_names
    operators = sum(n for name, n in first.op_counts.items() if name.startswith("aten."))
    plan = record.plan_stage.listing.text if record.plan_stage else ""
    arena = re.search(r"^ *graph.func .* arena\((.*)\) {$", plan, re.M)
    narrowed = Counter(record.narrowed.values())
    facts = {
        "inputs": ", ".join(inputs),
        "sizes": ", ".join(sizes),
        "outputs": ", ".join(f"{dtype_name(x.dtype)} of rank {x.rank}" for x in signature.outputs),
        "kernels": f"{len(calls)}, in {len(set(calls))} function(s)"
        + (f", from {operators} operator(s)" if operators else ""),
        "precision": ", ".join(f"{n} weight(s) in {x}" for x, n in narrowed.items()),
        "variants": str(1 + len(program.variants)) if program.variants else "",
        "rewrites": f"{applied} fired, {len(record.remarks) - applied} declined",
        "weights": _in_units(program.weights.nbytes),
        "arena": arena
        and (_in_units(int(arena[1])) if arena[1].isdigit() else f"{arena[1]} bytes"),
        "target": f"{record.target.name} ({record.target.architecture}), {threads} thread(s)",
        "also for": ", ".join(x.target for x in program.builds if x is not program.build),
        "compiled in": f"{sum(stage.seconds for stage in record.stages.values()):.1f} s"
        + ", and taken from the cache" * record.is_reused,
    }
    return Summary(record.title, [(name, text) for name, text in facts.items() if text])


def _in_units(bytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes >= size:
            return f"{bytes / size:.1f} {unit}"
    return f"{bytes} bytes"
