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
from ..listing import Listing
from ..saved_sources import plain_sources, read_sources
from ..stages import Stage
from ..translation import assembly_of


def packed(stages: Mapping[str, Stage], remarks: Sequence[Remark]) -> bytes:
    """The assembly is left out. It takes seconds to make, and follows from the LLVM IR."""
    listings: dict[int, Any] = {}
    listed: list[tuple[str, str, float, int | None]] = []
    for stage in stages.values():
        if stage.name != "asm" and id(listing := stage.listing) not in listings:
            listings[id(listing)] = listing.text, plain_sources(listing), listing.op_counts
        at = None if stage.name == "asm" else list(listings).index(id(stage.listing))
        listed.append((stage.name, stage.summary, stage.seconds, at))
    plain = listed, list(listings.values()), list(map(astuple, remarks))
    return zlib.compress(json.dumps(plain).encode(), level=1)


def unpacked(data: Any, target: Target) -> tuple[dict[str, Stage], list[Remark]]:
    listed, listings, remarks = json.loads(zlib.decompress(data))

    @cache  # stages that changed nothing share a listing
    def listing(at: int | None) -> Listing:
        if at is None:
            return assembly_of(listings[-1][0], target)
        text, sources, op_counts = listings[at]
        return Listing(text, read_sources(sources), Counter(op_counts))

    stages = {
        name: Stage(name, summary, seconds, partial(listing, at))
        for name, summary, seconds, at in listed
    }
    return stages, [Remark(*fields) for fields in remarks]
