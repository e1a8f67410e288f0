"""`stepwell generate`."""

import sys
from argparse import Namespace

from ..generation.language_model import generate

_PASSED_ON = "max_new_tokens", "temperature", "top_p", "seed", "raw", "precision", "threads"


def stream(options: Namespace) -> None:
    chosen = {name: getattr(options, name) for name in _PASSED_ON}
    encoding = sys.stdout.encoding or "utf-8"
    for piece in generate(options.model, options.prompt, cache=not options.no_cache, **chosen):
        print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print()
