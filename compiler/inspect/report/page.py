"""Joins the data, the style and the scripts into one self-contained HTML file."""

import base64
import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from string import Template

from ..profile import Profile
from ..record import Record
from ..summary import Summary
from .kernels import kernel_data
from .listings import Listings
from .sources import SourceTable

_HERE = Path(__file__).parent
_SCRIPTS = "dom", "selection", "code", "stages", "source", "graph", "charts", "trace", "main"


def page_of(record: Record, summary: Summary, profile: Profile | str) -> str:
    """The report's HTML. `profile` may be a string that says why there is no profile."""
    sources = SourceTable()
    data = {
        "title": summary.title,
        "facts": summary.facts,
        "remarks": list(map(asdict, record.remarks)),
        **Listings(sources).data(record),
        **kernel_data(record, profile, sources),
        **sources.data(),
    }
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    # All text from the model is in this JSON, which without a `<` cannot end its element. The
    # scripts only ever make text nodes of it, and the page's policy lets no others run.
    return Template(_read("page.html")).substitute(
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")
