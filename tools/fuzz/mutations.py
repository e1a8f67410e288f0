"""Damages saved files. Loading one must give an `ArtifactError`, or a function that is right."""

import json
import random
import struct
import tempfile
import traceback
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from verdicts import Verdict

import stepwell
from stepwell.runtime.artifact import container

ODD_VALUES = None, True, -1, 0, 2**63, 1.5, "", "weights", "object", [], {}, [[]], {"kind": "dict"}


@dataclass(frozen=True)
class Original:
    data: bytes
    input: np.ndarray
    result: np.ndarray


class _Counter(torch.nn.Module):
    """It has state, a size from data and an index to check."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("counts", torch.rand(24))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.counts.add_(x[0])
        return self.counts[(x > 1).nonzero()[:, 1]]


@cache
def originals() -> list[Original]:
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(24, 100), torch.nn.GELU(), torch.nn.Linear(100, 5))
    x, found = torch.randn(9, 24).numpy(), []
    for model, shapes in [(layers.eval(), [{0: "rows"}]), (_Counter().eval(), None)]:
        compiled = stepwell.compile(model, x, dynamic_shapes=shapes, cache=False)
        with tempfile.NamedTemporaryFile() as file:
            compiled.save(file.name)
            found.append(Original(Path(file.name).read_bytes(), x, compiled(x)))
    return found


@dataclass(frozen=True)
class Mutant:
    original: int
    edits: tuple[tuple[int, int, bytes], ...]
    """Each replaces a range of bytes."""
    is_forged: bool = False
    """Whether its checksums are made to fit. Nothing can tell then if it is safe to call."""

    @property
    def data(self) -> bytes:
        data = bytearray(originals()[self.original].data)
        for start, end, new in self.edits:
            data[start:end] = new
        return bytes(data)

    def __str__(self) -> str:
        edits = (f"  bytes {start} to {end} become {new[:400]!r}" for start, end, new in self.edits)
        return "\n".join([f"file {self.original}", *edits])


def mutant(seed: int) -> Mutant:
    rng = random.Random(seed)
    data = originals()[number := rng.randrange(len(originals()))].data
    if rng.random() < 0.2:
        return Mutant(number, ((0, len(data), _forged(data, rng)),), is_forged=True)
    return Mutant(number, tuple(_edit(data, rng) for _ in range(rng.choice([1, 1, 2, 5]))))


def _edit(data: bytes, rng: random.Random) -> tuple[int, int, bytes]:
    (header_bytes,) = struct.unpack_from("<I", data, 12)
    start = rng.randrange(rng.choice([32, 32 + header_bytes, len(data), len(data)]))
    length, other = rng.choice([1, 2, 4, 8, 64, 512, 4096]), rng.choice(originals()).data
    end, elsewhere = start + length, rng.randrange(len(other))
    return rng.choice(
        [
            (start, start + 1, bytes([data[start] ^ 1 << rng.randrange(8)])),
            (start, end, rng.randbytes(length)),
            (start, end, bytes([rng.choice([0, 255])]) * length),
            (start, end, other[elsewhere : elsewhere + length]),
            (start, start, rng.randbytes(length)),
            (start, end, b""),
            (start, len(data), b""),
            (start, len(data), other[start:]),  # as if one copy had overtaken another
        ]
    )


def _forged(data: bytes, rng: random.Random) -> bytes:
    """One value in the header is changed or dropped."""
    header, sections = container.read(np.frombuffer(data, np.uint8), "the original")
    if rng.random() < 0.8:
        _spoil(header, rng)
        container.write(file := BytesIO(), header, sections)
        return file.getvalue()
    (length,) = struct.unpack_from("<I", data, 12)
    whole = json.loads(data[32 : 32 + length])
    _spoil(whole["sections"], rng)
    text = json.dumps(whole, separators=",:").encode().ljust(length)
    fields = data[:24] + struct.pack("<I", zlib.crc32(text))
    return fields + struct.pack("<I", zlib.crc32(fields)) + text + data[32 + length :]


def _spoil(tree: Any, rng: random.Random) -> None:
    holder, key = rng.choice(list(_places(tree)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)


def _places(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 3)):
            yield tree, key
            yield from _places(tree[key])


def judge_file(mutant: Mutant) -> Verdict:
    data = mutant.data  # which a splice may have turned into another of the originals
    original = next((x for x in originals() if x.data == data), originals()[mutant.original])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        try:
            function = stepwell.load(file.name)
            if mutant.is_forged:
                return Verdict("forged and loaded")
            is_right = np.array_equal(function(original.input), original.result)
        except stepwell.ArtifactError as error:
            return Verdict("refused", str(error))
        except Exception as error:
            return Verdict("crash", "".join(traceback.format_exception(error, limit=-4)))
    return Verdict("matching" if is_right else "wrong")


def shrink_file(mutant: Mutant, fails: Callable[[Mutant], bool]) -> Mutant:
    singles = (Mutant(mutant.original, (edit,), mutant.is_forged) for edit in mutant.edits)
    return next(filter(fails, singles), mutant)
