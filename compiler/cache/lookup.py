"""Finds an earlier compilation of the same model, and proves that it is the same.

The key is the exported graph with its weights, the options and the compiler. Two things can still
differ under one key: the graphs that export gives if the first does not fit, and those of the
paths that the model takes at other sizes. An entry holds the fingerprints of both, and a hit traces
them again. A caller that knows what the graph follows from gives that `identity` instead.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import ArtifactError, CompileError
from ...lowering.layers import Layers
from ...lowering.target.cpu import Target
from ...runtime.artifact import serialisation
from ...runtime.program import Program
from ..frontend.capture.captured import Captured
from ..frontend.capture.fingerprint import digests_of_examples, fingerprint
from ..frontend.comparison.agreement import require_agreement
from ..frontend.entry import Exports, Variants
from ..frontend.importer.interface import Interface
from ..inspect.record import Record
from ..pipeline import Step
from . import transcript
from .folder import Folder


@dataclass(frozen=True)
class Hit:
    captured: Captured | None
    """The exported graph, or None if nothing had to be exported."""
    program: Program
    transcripts: Sequence[bytes]
    """The serialised compilation record of each variant."""


class Lookup:
    """One compilation's use of the cache: `find`, and after a miss, `witness` and `keep`."""

    def __init__(
        self,
        folder: Folder | None,
        targets: Sequence[Target],
        steps: Sequence[Step],
        identity: str | None = None,
        any_examples: bool = False,
    ) -> None:
        """With `any_examples`, a hit's lower precision may have been measured on other inputs."""
        self._identity, self._any_examples = identity, any_examples
        self._folder, self._targets, self._steps = folder, targets, steps
        self._key: str | None = None
        self._first: str | None = None
        self._evidence: dict[str, Any] = {}

    def find(self, exports: Exports, layers: Layers) -> Hit | None:
        if self._folder is None:
            return None
        if (first := self._identity or fingerprint(next(iter(exports)))) is None:
            return None
        targets = [
            vars(x) | {"features": sorted(x.features), "triple": x.triple} for x in self._targets
        ]
        facts = [first, targets, [step.name for step in self._steps], _COMPILER]
        if layers.kept:
            facts += [sorted(layers.kept.items()), layers.wrapper, layers.root]
        if not self._any_examples and any(step.precisions for step in self._steps):
            facts.append(digests_of_examples(next(iter(exports))))  # they decide what stays float
        self._first, self._key = first, hashlib.sha256(repr(facts).encode()).hexdigest()
        if (entry := self._folder.read(self._key)) is None:
            return None
        header, sections = entry
        program, captured = serialisation.put_together(header, sections), None
        if self._identity is None:
            if (variants := self._confirm(header["evidence"], exports)) is None:
                return None
            pairs, captured = zip(variants, program.signatures, strict=True), variants[0]
            program = program.with_signatures(
                [Interface(x).with_own_classes(saved) for x, saved in pairs]
            )
        transcripts = [bytes(sections[f"transcript {n}"]) for n in range(len(program.signatures))]
        return Hit(captured, program, transcripts)

    def witness(self, exports: Exports, variants: Variants) -> None:
        """Records the fingerprints of the graphs that the import used, so they can be freed."""
        if self._key is None or self._identity is not None:
            return
        fingerprints = list(self._fingerprints(exports.made))
        traces = [(list(shapes.items()), _print_of(x)) for shapes, x in variants.traces]
        if None in fingerprints or any(digest is None for _, digest in traces):
            self._key = None
        first, *others = (x.captured for x in variants.imported)
        self._evidence = {
            # A last None says that export had no further graph.
            "fingerprints": fingerprints + [None] * exports.is_exhausted,
            "traces": traces,
            "chosen": [x is first for x in exports.made].index(True),
            "variants": [[x is other for _, x in variants.traces].index(True) for other in others],
        }

    def keep(self, program: Program, records: Sequence[Record]) -> None:
        if self._folder is None or self._key is None:
            return
        with suppress(ArtifactError):  # its signature cannot be saved
            header, sections = serialisation.taken_apart(program)
            more = {f"transcript {n}": transcript.packed(x) for n, x in enumerate(records)}
            self._folder.write(self._key, header | {"evidence": self._evidence}, more | sections)

    def _fingerprints(self, graphs: Sequence[Captured]) -> Iterator[str | None]:
        yield self._first
        yield from map(fingerprint, graphs[1:])

    def _confirm(self, evidence: Mapping[str, Any], exports: Exports) -> list[Captured] | None:
        """Traces the model again. Returns each variant's graph, or None if any trace differs."""
        graphs = list(islice(exports, len(evidence["fingerprints"])))
        fingerprints = list(self._fingerprints(graphs))
        ended = [None] * exports.is_exhausted
        if None in fingerprints or fingerprints + ended != evidence["fingerprints"]:
            return None
        chosen, others = graphs[evidence["chosen"]], list[Any]()
        for shapes, digest in evidence["traces"]:
            other = None
            with suppress(CompileError):
                other = chosen.traced_at(dict(shapes))
            if _print_of(other) != digest:
                return None
            others.append(other)
        # Two models can have one graph, if export has dropped a part of one of them.
        require_agreement(chosen)
        return [chosen, *(others[n] for n in evidence["variants"])]


def _print_of(trace: Captured | None) -> str | None:
    return "refused" if trace is None else fingerprint(trace)


def _compiler() -> tuple[object, ...]:
    """The compiler's part of the cache key: a hash of its source, and its libraries' versions.

    The source is hashed because a checkout changes more often than its version number.
    """
    root, source = Path(__file__).parents[2], hashlib.sha256()
    parts = "compiler", "dialects", "integrations", "lowering", "runtime"
    for file in sorted([*root.glob("*.py"), *(x for p in parts for x in (root / p).rglob("*.py"))]):
        source.update(file.read_bytes())
    libraries = map(version, ("torch", "xdsl", "llvmlite", "numpy"))
    return source.hexdigest(), *libraries, sys.version_info[:2]


# Taken on import. A process that outlives an upgrade still runs the compiler that it began with.
_COMPILER = _compiler()
