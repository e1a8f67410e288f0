"""The schema of a saved file's header, since a valid checksum does not prove it well-formed."""

from typing import Any

# A list stands for any number of its item, and a tuple for one of its items.
_SIZE = {"name": str, "least": int, "most": (int, type(None))}
_AXIS = int, {"size": _SIZE, "scale": int, "offset": int}
_BUILD = {
    "target": str,
    "needs": {"architecture": str, "system": str, "features": [str]},
    "code": [str],
    "pool": str,
    "pool_version": int,
    "requirements": [str],
    "faults": [{"cause": str, "message": str}],
    "found_sizes": [str],
}
_SIGNATURE = {
    "parameters": dict,
    "positional": [str],
    "inputs": [{"name": str, "dtype": str, "shape": [_AXIS], "written": bool, "addressed": bool}],
    "sizes": [_SIZE],
    "result": dict,
    "outputs": [{"dtype": str, "rank": int, "is_found": bool}],
}
HEADER = {
    "variants": [{"signature": _SIGNATURE, "builds": [_BUILD]}],
    "key_offset": (int, type(None)),
}


def fits(value: Any, schema: Any) -> bool:
    match schema:
        case dict():
            is_whole = isinstance(value, dict) and schema.keys() <= value.keys()
            return is_whole and all(fits(value[key], part) for key, part in schema.items())
        case list([item]):
            return isinstance(value, list | tuple) and all(fits(x, item) for x in value)
        case tuple():
            return any(fits(value, option) for option in schema)
    return type(value) is schema
