"""A language model's perplexity, and its KL divergence from float32, beside llama.cpp's.

As in llama.cpp's own tool, the text is cut into windows, and the second half of each is scored.
Every engine takes the first half as a prompt and the rest token by token, as when it generates.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama_peer
import numpy as np
import texts
import torch
import transformers
from decoders import Decoder, decoder_of

import stepwell
from stepwell.integrations.huggingface.pretrained import causal_model

WINDOW, PROMPT = 512, 256


def windows_of(model: str, count: int) -> torch.Tensor:
    """The first `count` windows of the text. Each begins as the model's tokenizer begins a text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    start = tokenizer("").input_ids
    tokens = tokenizer("\n".join(texts.paragraphs()), add_special_tokens=False).input_ids
    step = WINDOW - len(start)
    windows = [start + tokens[n : n + step] for n in range(0, len(tokens) - step + 1, step)]
    return torch.tensor(windows[:count])


def decoded(decoder: Decoder, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    """For each window, the log-probabilities before each of its scored tokens."""
    for window in windows.tolist():
        logits = [np.array(decoder.go_to(window[:PROMPT]))]
        logits += (np.array(decoder.append(token)) for token in window[PROMPT:-1])
        yield torch.from_numpy(np.stack(logits)).log_softmax(-1)


def compare(options: argparse.Namespace) -> None:
    llama_peer.require_native_build()
    precisions = options.precisions or ["f32", "int8", "int4"]
    model, windows = causal_model(options.model), windows_of(options.model, options.windows)
    targets = windows[:, PROMPT:, None]
    print(f"\n{options.model} on {targets.numel():,} tokens, in {len(windows)} windows.")
    print(f"{'':<22}{'perplexity':>10}{'over float32':>18}{'KL divergence':>15}{'same top-1':>12}")
    expected = [model(x[None]).logits[0, PROMPT - 1 : -1].log_softmax(-1) for x in windows]

    def report(name: str, predictions: Iterator[torch.Tensor]) -> None:
        parts = zip(*map(_scores, predictions, expected, targets), strict=True)
        loss, excess, divergence, same = (torch.cat(x).double() for x in parts)
        change = f"{excess.mean().expm1():+.2%} ± {excess.std() / len(excess) ** 0.5:.2%}"
        figures = f"{divergence.mean():15.5f}{same.mean():12.1%}"
        print(f"  {name:<20}{loss.mean().exp():10.3f}{change:>18}{figures}", flush=True)

    report("transformers", iter(expected))
    formats = [name for x, name in llama_peer.FORMATS.items() if x in precisions]
    with tempfile.TemporaryDirectory() as folder:
        files = llama_peer.quantised(model, formats, Path(folder)) if formats else {}
        del model
        for name, file in files.items():
            peer = llama_peer.Decoder(file, options.threads, WINDOW, llama_peer.DEFAULT_SETTINGS)
            report(f"llama.cpp {name}", decoded(peer, windows))
    for precision in precisions:
        ours = stepwell.LanguageModel(options.model, precision=precision, threads=options.threads)
        report(precision, decoded(decoder_of(ours, WINDOW), windows))


def _scores(
    found: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """For each token: its loss, that less float32's, the divergence, and whether top-1 agrees."""
    loss, exact = -found.gather(1, targets), -expected.gather(1, targets)
    divergence = (expected.exp() * (expected - found)).sum(1)
    return loss, loss - exact, divergence, found.argmax(1) == expected.argmax(1)
