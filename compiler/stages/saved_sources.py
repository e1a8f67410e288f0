"""The sources of a dump's lines, in a file beside the stages, whose text stays free of them.

Each record has a checksum and a location for each line of a stage. So a line finds its source again
in an edited copy, under any name, for as long as that line is unchanged.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from ...dialects.source import Source, location_of, sources_in
from .labels import without_label
from .listing import Listing


def plain_sources(listing: Listing) -> dict[str, Any]:
    """The location of each line of a listing, as plain data for JSON."""
    distinct = {id(location): location for location in listing.locations}
    numbers = {key: n for n, key in enumerate(distinct)}
    return {
        "locations": [numbers[id(location)] for location in listing.locations],
        "table": [[[*vars(x).values()] for x in sources_in(each)] for each in distinct.values()],
    }


def read_sources(plain: Mapping[str, Any]) -> list[LocationAttr]:
    table = [location_of(Source(*fields) for fields in group) for group in plain["table"]]
    return [table[number] for number in plain["locations"]]


def append_sources(path: Path, listing: Listing) -> None:
    record = {"checksums": _checksums(listing.text.split("\n")), **plain_sources(listing)}
    with path.open("a") as file:
        print(json.dumps(record, separators=(",", ":")), file=file)


def find_sources(path: Path, lines: Sequence[str]) -> dict[int, LocationAttr]:
    """The saved location of each line, by its number from 0, from the most similar stage."""
    ours = _checksums(lines)
    records = map(json.loads, path.read_text().splitlines())
    nearest = min(records, key=lambda record: len(set(ours) ^ set(record["checksums"])))
    locations = read_sources(nearest)
    matches = SequenceMatcher(None, nearest["checksums"][: len(locations)], ours)
    return {
        new + step: locations[old + step]
        for old, new, length in matches.get_matching_blocks()
        for step in range(length)
    }


def _checksums(lines: Sequence[str]) -> list[int]:
    return [zlib.crc32(without_label(line).strip().encode()) for line in lines]
