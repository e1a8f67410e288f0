"""Brings the header of an earlier format version up to the present one."""

from collections.abc import Mapping
from typing import Any


def upgraded(header: Mapping[str, Any], version: int) -> dict[str, Any]:
    header = dict(header)
    if version < 2:  # it had one variant, one object file in a build, and no random numbers
        builds = [x | {"code": [x["code"]]} for x in header.pop("builds")]
        variant = {"signature": header.pop("signature"), "builds": builds}
        header |= {"variants": [variant], "key_offset": None}
    return header
