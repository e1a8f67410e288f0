"""A program as the header and the sections of a `.stepwell` file."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ...errors import ArtifactError
from ..call.faults import Fault
from ..call.signature import Signature
from ..cpu import Needs
from ..program import Build, Program, Variant
from . import container, portable, schema
from .files import replacing

WEIGHTS = "weights"


def save(program: Program, path: str | os.PathLike[str]) -> container.Placement:
    parts = taken_apart(program)
    with replacing(path, ArtifactError) as file:
        return container.write(file, *parts)


def open_file(path: str | os.PathLike[str], verify: bool, mmap: bool) -> Program:
    data = container.mapped(path) if mmap else container.copied(path)
    parts = container.read(data, str(path), () if verify else [WEIGHTS])
    with container.understanding(str(path)):
        return put_together(*parts)


def taken_apart(program: Program) -> tuple[dict[str, Any], dict[str, Any]]:
    objects: dict[str, bytes] = {}

    def section(kind: str, code: bytes) -> str:
        """Add `code` as a section, and return its name. Variants share the thread pool's."""
        name = next((x for x in objects if objects[x] == code), f"{kind} {len(objects)}")
        objects[name] = code
        return name

    def plain(build: Build) -> dict[str, Any]:
        code = [section("code", x) for x in build.code]
        fields = asdict(build) | {"code": code, "pool": section("pool", build.pool)}
        fields["found_sizes"] = fields.pop("data_sizes")
        return fields

    variants = [
        {"signature": _plain_signature(x.signature), "builds": list(map(plain, x.builds))}
        for x in (program, *program.variants)
    ]
    header = {"variants": variants, "key_offset": program.key_offset}
    return header, {**objects, "state": program.state, WEIGHTS: program.weights}


def _plain_signature(signature: Signature) -> dict[str, Any]:
    try:
        json.dumps(plain := portable.to_plain(signature), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ArtifactError(
            f"A key among the model's arguments or results cannot be saved: {error}.\n"
            "Use strings, numbers and tuples of them as keys."
        ) from None
    return plain


def put_together(header: Mapping[str, Any], sections: Mapping[str, np.ndarray]) -> Program:
    def build(plain: Mapping[str, Any]) -> Build:
        return Build(
            plain["target"],
            Needs(**plain["needs"]),
            [bytes(sections[name]) for name in plain["code"]],
            bytes(sections[plain["pool"]]),
            plain["pool_version"],
            plain["requirements"],
            [Fault(**fault) for fault in plain["faults"]],
            plain["found_sizes"],
        )

    def variant(plain: Mapping[str, Any]) -> Variant:
        signature = portable.from_plain(plain["signature"])
        if len(signature.output_names) != len(signature.outputs) or not plain["builds"]:
            raise ValueError("the result does not hold the outputs, or there is no code")
        return Variant(signature, list(map(build, plain["builds"])))

    if not schema.fits(header, schema.HEADER):
        raise ValueError("the header does not fit the schema")
    (first, *others), offset = map(variant, header["variants"]), header["key_offset"]
    first.signature.spanning([x.signature for x in others])  # which needs equal inputs
    if offset is not None and not 0 <= offset <= len(sections["state"]) - 8:
        raise ValueError("the key lies outside the state")
    state = sections["state"].copy()
    return Program(first.signature, first.builds, sections[WEIGHTS], state, others, offset)
