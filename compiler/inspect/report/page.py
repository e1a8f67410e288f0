"""Joins the data, the style and the scripts into one self-contained HTML file."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from ....lowering.compilation import Remark
from ..profile import Profile
from ..record import Record
from ..roofs import FmaPeak, memory_bandwidth
from ..summary import Summary
from ..timings import Timings
from .kernels import kernel_data
from .listings import Listings
from .memory import memory_data
from .sources import SourceTable

_HERE = Path(__file__).parent
# They share one scope. Each uses only those before it while it loads.
_SCRIPTS = (
    *("dom", "format", "state", "model", "selection", "tables", "code", "search", "charts"),
    *("stages", "source", "remarks", "layout", "zoom", "boxes", "graph", "memory"),
    *("roofline", "details", "levels", "panel", "main"),
)


def page_of(summaries: Mapping[Record, Summary], timings: Timings) -> str:
    """The report's HTML for some functions and variants. It opens on the one that took longest."""
    functions = [_function(record, x, timings) for record, x in summaries.items()]
    seconds = [sum(x.get("seconds", 0) for x in function["kernels"]) for function in functions]
    data = {
        "functions": functions,
        "slowest": seconds.index(max(seconds)),
        "roofs": _roofs(timings.total().threads) if timings else None,
    }
    script = "\n".join(['"use strict";', *(_read(f"scripts/{name}.js") for name in _SCRIPTS)])
    # All text from the model is in this JSON, which without a `<` cannot end its element. The
    # scripts only ever make text nodes of it, and the page's policy lets no others run.
    return Template(_read("page.html")).substitute(
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _function(record: Record, summary: Summary, timings: Timings) -> dict[str, Any]:
    sources, timed = SourceTable(), timings.of(record)
    profile = timed if isinstance(timed, Profile) else None
    return {
        "title": timings.title(record),
        "facts": [*summary.facts, *([("timed", profile.caption)] if profile else [])],
        "untimed": None if profile else timed,
        **Listings(sources).data(record),
        **kernel_data(record, profile, sources),
        "memory": memory_data(record, profile),
        "remarks": [_remark(remark, sources) for remark in record.remarks],
        **sources.data(),
    }


def _remark(remark: Remark, sources: SourceTable) -> dict[str, Any]:
    return {
        "stage": remark.stage,
        "applied": remark.applied,
        "message": remark.message,
        "where": remark.source,
        "source": sources.number(remark.origin) if remark.origin and remark.origin.line else None,
    }


def _roofs(threads: int) -> dict[str, float]:
    peak = FmaPeak(threads)  # the best of several, or a busy moment would put kernels above it
    return {"flops": max(peak.flops() for _ in range(3)), "bytes": memory_bandwidth(threads)}


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")
