"""`stepwell generate` and `stepwell chat`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ...errors import InputError
from ...integrations.generation.language_model import LanguageModel, generate
from ...integrations.generation.sampling import Sampling


def stream(options: Namespace) -> None:
    chosen = _sampling(options) | _compiling(options)
    _show(generate(options.model, options.prompt, raw=options.raw, **chosen))


def chat(options: Namespace) -> None:
    Sampling(**(sampling := _sampling(options)))  # a mistake shows before the compilation
    conversation = LanguageModel(options.model, **_compiling(options)).conversation(raw=options.raw)
    for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/reset":
            conversation.reset()
        elif line.strip():
            try:
                _show(conversation.generate(line, **sampling))
            except InputError as error:
                print(error, file=sys.stderr)
            except KeyboardInterrupt:
                print()


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401, it gives `input` a history and the arrow keys
    with suppress(EOFError):
        while True:
            yield input("> " * is_typed)


def _sampling(options: Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(Sampling)}


def _compiling(options: Namespace) -> dict[str, Any]:
    return {
        "precision": options.precision,
        "keep_float": options.keep_float,
        "threads": options.threads,
        "cache": not options.no_cache,
    }


def _show(pieces: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for piece in pieces:
        print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print()
