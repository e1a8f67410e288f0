"""A dump folder: one numbered file for each stage, and what it takes to compile one further."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from xdsl.dialects.builtin import LocationAttr

from ...dialects.tensor import DType
from ...errors import CompileError, Error
from ...interrupts import uninterrupted
from ...lowering.compilation import Compilation, Sample
from ...lowering.layers import Layers
from ...lowering.target.cpu import host
from ...runtime.artifact import portable
from ...runtime.call.signature import Signature
from ..inspect.probes import sizes_of
from ..pipeline import STAGE_NAMES
from .array_files import add_array
from .labels import labelled
from .listing import Listing
from .recording import Stage
from .saved_sources import append_sources, find_sources

MANIFEST, WEIGHTS, SOURCES = "stepwell-dump.json", "stepwell-weights.npz", "stepwell-sources.jsonl"
EXAMPLES = "stepwell-examples.npz"
_VERSION = 2
_SUFFIXES = {"llvm": "ll", "asm": "s"}


class WeightFile(Mapping[str, np.ndarray]):
    """The weights of all stages, in an archive that `numpy.load` reads. A name has one value."""

    def __init__(self, path: Path) -> None:
        self._path, self._names = path, set[str]()
        if path.exists():
            with _reading(path), zipfile.ZipFile(path) as archive:
                self._names = {unquote(name.removesuffix(".npy")) for name in archive.namelist()}

    def add(self, weights: Mapping[str, np.ndarray]) -> None:
        if new := [name for name in weights if name not in self._names]:
            with _writing(self._path.parent), zipfile.ZipFile(self._path, "a") as archive:
                for name in new:
                    add_array(archive, _member(name), weights[name])
                    self._names.add(name)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        with _reading(self._path), zipfile.ZipFile(self._path) as archive:
            array = np.lib.format.read_array(archive.open(_member(name)), allow_pickle=False)
            return array.astype(DType.of(array).numpy, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _member(name: str) -> str:
    return quote(name, safe="") + ".npy"


@dataclass(frozen=True)
class Dump:
    """A dump folder, as it is read back."""

    folder: Path
    signature: Signature
    target: str | None
    vector_bytes: int
    cpu: str | None
    """The name of the CPU that its schedules were chosen for."""
    weights: WeightFile
    layers: Layers

    def sources_of(self, lines: Sequence[str]) -> Mapping[int, LocationAttr]:
        with _reading(path := self.folder / SOURCES):
            return find_sources(path, lines)

    def example(self) -> Sample | None:
        """The inputs that the model was compiled with, if the folder has them."""
        if not (saved := WeightFile(path := self.folder / EXAMPLES)):
            return None
        with _reading(path):
            inputs = [saved[str(n)] for n in range(len(self.signature.inputs))]
            return Sample(inputs, sizes_of(self.signature, inputs))

    @staticmethod
    def beside(stage: Path) -> "Dump":
        if not stage.is_file():
            raise CompileError(f"There is no file {stage}.")
        return Dump.at(stage.parent)

    @staticmethod
    def at(folder: Path) -> "Dump":
        if not (path := folder / MANIFEST).is_file():
            raise CompileError(
                f"There is no {MANIFEST} in {folder}.\n"
                "A stage needs the folder that `dump` wrote, which has its weights and its inputs."
            )
        with _reading(path):
            manifest = json.loads(path.read_bytes())
            if manifest["version"] > _VERSION:
                raise CompileError(f"A newer Stepwell wrote {folder}. Dump the model again.")
            signature = portable.from_plain(manifest["signature"])
            facts = manifest["target"], manifest["vector_bytes"], manifest.get("cpu")
            layers = Layers(**manifest.get("layers", {}))
        return Dump(folder, signature, *facts, WeightFile(folder / WEIGHTS), layers)


class DumpWriter:
    """Writes each stage as soon as it exists, so that a failing pass leaves its input behind."""

    def __init__(
        self, folder: Path, signature: Signature, compilation: Compilation, reached: str
    ) -> None:
        """`reached` is the stage that the compilation starts from."""
        target = compilation.target
        self._folder, self._weights, self._files = folder, compilation.weights, list[str]()
        self._last: Listing | None = None
        self._reached = reached
        self._manifest = {
            "version": _VERSION,
            "target": target.name if target != host() else None,
            "vector_bytes": target.vector_bytes,
            "cpu": target.name,
            "files": self._files,
            "signature": portable.to_plain(signature),
            "layers": asdict(compilation.layers),
        }
        with uninterrupted(), _writing(folder):
            _clear(folder)
        self._weights.saved = self._saved = WeightFile(folder / WEIGHTS)
        inputs = compilation.example.inputs if compilation.example else ()
        self._examples = {str(n): x for n, x in enumerate(inputs)}
        self._saved_examples = WeightFile(folder / EXAMPLES)

    def write(self, stage: Stage) -> None:
        name = f"{len(self._files):02}-{stage.name}.{_SUFFIXES.get(stage.name, 'mlir')}"
        listing = stage.listing
        if stage.name in STAGE_NAMES:
            self._reached = max(self._reached, stage.name, key=STAGE_NAMES.index)
        with uninterrupted(), _writing(self._folder):
            self._files.append(name)
            (self._folder / MANIFEST).write_text(json.dumps(self._manifest, default=repr))
            text = listing.text
            if stage.name not in _SUFFIXES:
                text = labelled(text, stage.name, self._reached)
            (self._folder / name).write_text(text, encoding="utf-8")
            if listing.locations and listing is not self._last:
                append_sources(self._folder / SOURCES, listing)
            self._last = listing
            self._saved.add(self._weights)
            self._saved_examples.add(self._examples)


def folder_of_variant(dump: Path, n: int) -> Path:
    return dump / f"variant-{n}" if n else dump


def _clear(folder: Path) -> None:
    """An earlier dump may have had other stages. Files that it did not write are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    ours = [WEIGHTS, SOURCES, EXAMPLES]
    with suppress(OSError, ValueError, KeyError, TypeError):
        ours += json.loads((folder / MANIFEST).read_bytes())["files"]
    for path in folder.iterdir():
        if path.name in ours:
            path.unlink()
        elif re.fullmatch(r"variant-\d+", path.name) and (path / MANIFEST).is_file():
            _clear(path)
            (path / MANIFEST).unlink()
            with suppress(OSError):  # it holds other files too
                path.rmdir()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # there is no end to the ways in which a file can be damaged
        raise CompileError(f"{path} is missing or damaged. Dump the model again.") from error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompileError(
            f"Cannot write the stages to {folder}: {error.strerror}.\n"
            "Give `dump` a folder that can be written."
        ) from error
