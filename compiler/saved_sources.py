"""The sources of a dump's lines, in a file beside the stages, whose text stays free of them.

Each record has a checksum and a location for each line of a stage. So a line finds its source again
in an edited copy, under any name, for as long as that line is unchanged.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple
from difflib import SequenceMatcher
from pathlib import Path

from xdsl.dialects.builtin import LocationAttr

from ..dialects.source import Source, location_of, sources_in
from .listing import Listing


def append_sources(path: Path, listing: Listing) -> None:
    distinct = {id(location): location for location in listing.locations}
    numbers = {key: n for n, key in enumerate(distinct)}
    record = {
        "checksums": _checksums(listing.text.split("\n")),
        "locations": [numbers[id(location)] for location in listing.locations],
        "table": [list(map(astuple, sources_in(location))) for location in distinct.values()],
    }
    with path.open("a") as file:
        print(json.dumps(record, separators=(",", ":")), file=file)


def find_sources(path: Path, lines: Sequence[str]) -> dict[int, LocationAttr]:
    """By the number of a line, from 0. They come from the stage that is most like these lines."""
    ours = _checksums(lines)
    records = map(json.loads, path.read_text().splitlines())
    nearest = min(records, key=lambda record: len(set(ours) ^ set(record["checksums"])))
    table = [location_of(Source(*fields) for fields in group) for group in nearest["table"]]
    matches = SequenceMatcher(None, nearest["checksums"][: len(nearest["locations"])], ours)
    return {
        new + step: table[nearest["locations"][old + step]]
        for old, new, length in matches.get_matching_blocks()
        for step in range(length)
    }


def _checksums(lines: Sequence[str]) -> list[int]:
    return [zlib.crc32(line.strip().encode()) for line in lines]
