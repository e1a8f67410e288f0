"""Text generation with a Llama, beside llama.cpp, transformers and the memory's bandwidth."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import llama_peer
import numpy as np
import resident
import torch
from decoders import MODEL, Decoder, cache_bytes_of_a_token, decoder_of
from measure import be_quiet, quartiles, take_turns

import stepwell
from stepwell.compiler.inspect.roofs import memory_bandwidth
from stepwell.integrations.huggingface.pretrained import causal_model
from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores

NEW, PROMPT, LONG = 64, 256, 4096
# For choosing llama.cpp's settings.
TRIAL_NEW, TRIALS = 16, 3
TOKENS = np.random.default_rng(0).integers(1, 1000, LONG).tolist()
# The mean number of tokens that a step of each kind of decoding attends to.
CONTEXTS = {"decoding": NEW // 2, "long": LONG - NEW // 2}
WORKS = *CONTEXTS, "prompt"
PEERS = {"f32": "transformers"} | llama_peer.FORMATS
# Does some work, and gives the seconds for one token.
Timer: TypeAlias = Callable[[], float]
NewDecoder: TypeAlias = Callable[[int], Decoder]


@dataclass(frozen=True)
class Engine:
    timers: Mapping[str, Timer]
    step_bytes: Mapping[str, float]
    """The weights, keys and values that a step reads, for each kind of decoding."""
    file_bytes: int = 0
    """Zero for an engine that writes no file."""


@dataclass(frozen=True)
class Weights:
    """What is kept of the model in float32, which is too large to keep whole."""

    nbytes: int
    share_read: float
    """A step reads all but an embedding table that the output does not share.

    In bytes, this share is exact only if that table is stored as narrow as the other weights.
    """

    @staticmethod
    def of(model: Any) -> "Weights":
        nbytes, table = sum(x.nbytes for x in model.parameters()), model.get_input_embeddings()
        unread = 0 if model.config.tie_word_embeddings else table.weight.nbytes
        return Weights(nbytes, 1 - unread / nbytes)


def per_token(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) / count


def decoding(decoder: Decoder, prompt: Sequence[int], count: int) -> Timer:
    """Takes the prompt once. The timer then decodes `count` tokens, from the prompt's last on."""

    def decode() -> None:
        logits = decoder.go_to(prompt)  # only its last token is computed again
        for _ in range(count - 1):
            logits = decoder.append(int(logits.argmax()))

    decoder.go_to(prompt)
    return partial(per_token, count, decode)


def prompting(decoder: Decoder) -> Timer:
    def timer() -> float:
        decoder.go_to([0])  # no prompt begins so, and the cache is then of no use
        return per_token(PROMPT, partial(decoder.go_to, TOKENS[:PROMPT]))

    timer()
    return timer


def timer_for(work: str, new_decoder: NewDecoder) -> Timer:
    if work == "prompt":
        return prompting(new_decoder(PROMPT))
    context = CONTEXTS[work] + NEW // 2
    return decoding(new_decoder(context), TOKENS[: context - NEW + 1], NEW)


def with_stepwell(
    precision: str, original: Weights, options: argparse.Namespace, folder: Path
) -> Engine:
    before, start = resident.reset_peak(), time.perf_counter()
    ours = stepwell.LanguageModel(
        options.model, precision=precision, threads=options.threads, cache=False
    )
    line = f"{precision}: loaded and compiled in {time.perf_counter() - start:.0f} s"
    if before is not None:
        peak = resident.peak() - before
        share = peak / original.nbytes
        line += f", at a peak of {peak / 1e6:,.0f} MB, or {share:.2f} times the model in float32"
    print(line, flush=True)
    ours.function.save(file := folder / f"{precision}.stepwell")
    weights = ours.function._program.weights.nbytes * original.share_read
    return Engine(
        {work: timer_for(work, partial(decoder_of, ours)) for work in options.works},
        {work: weights + n * cache_bytes_of_a_token(ours) for work, n in CONTEXTS.items()},
        file.stat().st_size,
    )


def with_transformers(model: Any) -> Engine:
    lengths = {"min_new_tokens": NEW, "max_new_tokens": NEW}
    decode = partial(model.generate, torch.tensor([TOKENS[:1]]), do_sample=False, **lengths)
    return Engine({"decoding": partial(per_token, NEW, decode)}, {})


def fastest_settings(file: Path, work: str, threads: int) -> tuple[str, str]:
    """llama.cpp's best settings for one kind of work, by short trials that take turns."""

    def trial(settings: tuple[str, str]) -> Timer:
        if work == "long":
            decoder = llama_peer.RepeatingDecoder(file, threads, LONG, settings)
            decoder.fill(TOKENS[:NEW], LONG // NEW - 1)
            return decoding(decoder, [*decoder.tokens, 0], TRIAL_NEW)
        return timer_for(work, partial(llama_peer.Decoder, file, threads, settings=settings))

    times = take_turns({x: trial(x) for x in llama_peer.SETTINGS}, TRIALS)
    attention, cache = best = min(times, key=lambda x: times[x].min())
    print(f"llama.cpp {work}: {attention}, with keys and values in {cache}", flush=True)
    return best


def with_llama_cpp(model: Any, options: argparse.Namespace, folder: Path) -> dict[str, Engine]:
    formats = [name for x, name in llama_peer.FORMATS.items() if x in options.precisions]
    if not formats:
        return {}
    files = llama_peer.quantised(model, formats, folder)
    # The settings only concern attention, which is the same in every format.
    best = {x: fastest_settings(files[formats[-1]], x, options.threads) for x in options.works}

    def engine(file: Path) -> Engine:
        timers, step_bytes, weights = {}, {}, llama_peer.weight_bytes_of_a_step(file)
        for work, settings in best.items():
            new_decoder = partial(llama_peer.Decoder, file, options.threads, settings=settings)
            timers[work] = timer_for(work, new_decoder)
            if work in CONTEXTS:
                token = llama_peer.cache_bytes_of_a_token(model.config, settings)
                step_bytes[work] = weights + CONTEXTS[work] * token
        return Engine(timers, step_bytes, file.stat().st_size)

    return {name: engine(file) for name, file in files.items()}


def compare(engines: Mapping[str, Engine], options: argparse.Namespace) -> None:
    timers = {
        (name, work): engine.timers[work]
        for work in options.works
        for name, engine in engines.items()
        if work in engine.timers
    }
    timers["memory", "byte"] = lambda: 1 / memory_bandwidth(options.threads)
    times = take_turns(timers, options.rounds)
    byte = times.pop(("memory", "byte"))

    print(f"\nThe memory gives {1e-9 / np.median(byte):.1f} GB/s.", end=" ")
    print("Ratios are taken in each round: the median, and its quartiles.")
    print(f"{'':<22}{'tokens/s':>9}  {'over the peer':<21}{'MB a step':>9}  share of the bandwidth")
    for (name, work), seconds in times.items():
        peer = times.get((PEERS.get(name, ""), work))
        lead = "" if peer is None else quartiles(peer / seconds)
        row = f"{work:<9}{name:<13}{1 / np.median(seconds):9.1f}  {lead:<21}"
        if read := engines[name].step_bytes.get(work):
            row += f"{read / 1e6:9.1f}  {quartiles(read * byte / seconds)}"
        print(row.rstrip())
    for precision in options.precisions:
        ours, peer = engines[precision].file_bytes, engines[PEERS[precision]].file_bytes
        line = f"The file in {precision} has {ours / 1e6:.1f} MB"
        if peer:
            line += f", or {ours / peer:.2f} times the {peer / 1e6:.1f} MB of {PEERS[precision]}"
        print(f"{line}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama, by name or folder")
    parser.add_argument("--precisions", nargs="+", choices=PEERS, default=["int8", "int4"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.threads < 1 or options.rounds < 3:
        parser.error("give 1 or more threads, and 3 or more rounds")
    llama_peer.require_native_build()
    be_quiet()
    torch.set_num_threads(options.threads)
    print(
        f"{options.model} on {host().cpu}, {options.threads} thread(s). The works are decoding "
        f"{NEW} tokens, the same up to a long context of {LONG:,}, and a prompt of {PROMPT}.",
        flush=True,
    )
    model = causal_model(options.model)
    # So that the first precision is not charged for the memory of the compiler's own code.
    stepwell.compile(torch.nn.Linear(2, 2), torch.ones(2, 2), cache=False)
    with tempfile.TemporaryDirectory() as folder:
        engines = with_llama_cpp(model, options, Path(folder))
        if "f32" in options.precisions:
            engines["transformers"] = with_transformers(model)
        original = Weights.of(model)
        del model
        for precision in options.precisions:
            engines[precision] = with_stepwell(precision, original, options, Path(folder))
        os.sync()
        compare(engines, options)


if __name__ == "__main__":
    main()
