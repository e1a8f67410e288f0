"""The stages and the remarks of a compilation, as bytes."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cache, partial
from typing import Any

from ...lowering.compilation import Remark
from ...lowering.target import Target
from ..late_listings import LATE, late_listing
from ..listing import Listing
from ..saved_sources import plain_sources, read_sources
from ..stages import Stage


def packed(stages: Mapping[str, Stage], remarks: Sequence[Remark]) -> bytes:
    """The late stages are left out, since each follows from the one before."""
    listings: dict[int, Any] = {}
    listed: list[tuple[str, str, float, int | None]] = []
    for stage in stages.values():
        if stage.name not in LATE and id(listing := stage.listing) not in listings:
            listings[id(listing)] = listing.text, plain_sources(listing), listing.op_counts
        at = None if stage.name in LATE else list(listings).index(id(stage.listing))
        listed.append((stage.name, stage.summary, stage.seconds, at))
    plain = listed, list(listings.values()), list(map(astuple, remarks))
    return zlib.compress(json.dumps(plain).encode(), level=1)


def unpacked(data: Any, target: Target) -> tuple[dict[str, Stage], list[Remark]]:
    listed, listings, remarks = json.loads(zlib.decompress(data))

    @cache  # stages that changed nothing share a listing
    def listing(at: int) -> Listing:
        text, sources, op_counts = listings[at]
        return Listing(text, read_sources(sources), Counter(op_counts))

    stages: dict[str, Stage] = {}
    for name, summary, seconds, at in listed:
        if at is None:
            make = partial(late_listing, name, [*stages.values()][-1], target)
        else:
            make = partial(listing, at)
        stages[name] = Stage(name, summary, seconds, make)
    return stages, [Remark(*fields) for fields in remarks]
