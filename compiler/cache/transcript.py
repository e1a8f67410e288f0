"""Serialises the record of a compilation for the cache, and reads it back."""

import json
import zlib
from collections import Counter
from dataclasses import astuple, replace
from functools import cache, partial
from typing import Any

from ...dialects.source import Source
from ...lowering.compilation import Remark
from ..inspect.record import Record
from ..stages.late_listings import LATE, late_listing
from ..stages.listing import Listing
from ..stages.recording import Stage
from ..stages.saved_sources import plain_sources, read_sources

_FACTS = (
    *("kernel_names", "offsets", "state_names", "earlier_widths"),
    *("input_sizes", "narrowed", "other_llvm"),
)


def packed(record: Record) -> bytes:
    """Serialises a record, without the late stages: each is rebuilt from the one before."""
    listings: dict[int, Any] = {}
    listed: list[tuple[str, str, float, int | None]] = []
    for stage in record.stages.values():
        if stage.name not in LATE and id(listing := stage.listing) not in listings:
            listings[id(listing)] = listing.text, plain_sources(listing), listing.op_counts
        at = None if stage.name in LATE else list(listings).index(id(stage.listing))
        listed.append((stage.name, stage.summary, stage.seconds, at))
    facts = {name: getattr(record, name) for name in _FACTS}
    plain = listed, list(listings.values()), list(map(astuple, record.remarks)), facts
    return zlib.compress(json.dumps(plain).encode(), level=1)


def unpacked(data: Any, blank: Record) -> Record:
    """Deserialises a record. `blank` supplies the fields that a cache entry does not keep."""
    listed, listings, remarks, facts = json.loads(zlib.decompress(data))

    @cache  # stages that changed nothing share a listing
    def listing(at: int) -> Listing:
        text, sources, op_counts = listings[at]
        return Listing(text, read_sources(sources), Counter(op_counts))

    stages: dict[str, Stage] = {}
    for name, summary, seconds, at in listed:
        if at is None:
            make = partial(late_listing, name, [*stages.values()][-1], blank.target)
        else:
            make = partial(listing, at)
        stages[name] = Stage(name, summary, seconds, make)
    remarks = [Remark(*fields, origin=origin and Source(*origin)) for *fields, origin in remarks]
    return replace(blank, stages=stages, remarks=remarks, is_reused=True, **facts)
