"""A program as the header and the sections of a `.stepwell` file."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ..errors import ArtifactError
from . import container, portable, schema
from .cpu import Needs
from .faults import Fault
from .files import replacing
from .program import Build, Program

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
    signature = portable.to_plain(program.signature)
    try:
        json.dumps(signature, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ArtifactError(
            f"A key among the model's arguments or results cannot be saved: {error}.\n"
            "Use strings, numbers and tuples of them as keys."
        ) from None
    codes, builds = {}, list(map(asdict, program.builds))
    for n, build in enumerate(builds):
        objects = {f"code {n}.{k}": code for k, code in enumerate(build["code"])}
        codes |= objects | {f"pool {n}": build["pool"]}
        build.update(code=list(objects), pool=f"pool {n}")
    header = {"signature": signature, "builds": builds}
    return header, {**codes, "state": program.state, WEIGHTS: program.weights}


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

    if not schema.fits(header, schema.HEADER) or not header["builds"]:
        raise ValueError("the header does not fit the schema")
    builds, signature = list(map(build, header["builds"])), portable.from_plain(header["signature"])
    if len(signature.output_names) != len(signature.outputs):
        raise ValueError("the result does not hold the outputs")
    return Program(signature, builds, sections[WEIGHTS], sections["state"].copy())
