"""Brings the header of an earlier format version up to the present one."""

from collections.abc import Mapping
from typing import Any


def upgraded(header: Mapping[str, Any], version: int) -> dict[str, Any]:
    header = dict(header)
    if version < 2:  # a build had one object file, and drew no random numbers
        header["builds"] = [x | {"code": [x["code"]]} for x in header["builds"]]
    return header
