"""Text generation with a Llama, beside transformers, llama.cpp and the memory's bandwidth."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_peer
import torch
from measure import PAUSE_SECONDS

import stepwell
from stepwell.compiler.inspect.roofs import memory_bandwidth
from stepwell.integrations.huggingface.pretrained import causal_model
from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW, PROMPT, LONG = 128, 256, 2000
TOKENS = torch.randint(1000, (LONG,), generator=torch.Generator().manual_seed(0)).tolist()
WORKS = "decoding", "long", "prompt"
# Each gives the seconds for one token.
Timers = dict[str, Callable[[], float]]


def per_token(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) / count


def timers_of(new_decoder: Callable[[int], Any]) -> Timers:
    """The same three kinds of work for any engine, given a decoder with room for so many tokens."""
    short, long = new_decoder(PROMPT), new_decoder(LONG + NEW)
    short.go_to(TOKENS[:PROMPT])
    long.go_to(TOKENS)

    def decode(decoder: Any, known: int) -> None:
        logits = decoder.go_to(TOKENS[: known + 1])
        for _ in range(NEW - 1):
            logits = decoder.append(int(logits.argmax()))

    def take_prompt() -> None:
        short.tokens.clear()
        short.go_to(TOKENS[:PROMPT])

    return {
        "decoding": partial(per_token, NEW, partial(decode, short, 0)),
        "long": partial(per_token, NEW, partial(decode, long, LONG - NEW // 2)),
        "prompt": partial(per_token, PROMPT, take_prompt),
    }


def with_stepwell(precision: str, threads: int, folder: Path) -> Timers:
    start = time.perf_counter()
    model = stepwell.LanguageModel(MODEL, precision=precision, threads=threads, cache=False)
    seconds, file = time.perf_counter() - start, folder / "model.stepwell"
    model.function.save(file)
    print(f"{precision}: compiled in {seconds:.0f} s, saved in {file.stat().st_size / 1e6:.1f} MB")

    def new_decoder(room: int) -> Any:
        (decoder := model._loaded.decoder()).reserve(room)
        return decoder

    return {f"{precision} {work}": timer for work, timer in timers_of(new_decoder).items()}


def with_transformers(model: Any) -> Timers:
    lengths = {"min_new_tokens": NEW, "max_new_tokens": NEW}
    decode = partial(model.generate, torch.tensor([TOKENS[:1]]), do_sample=False, **lengths)
    return {"transformers decoding": partial(per_token, NEW, decode)}


def with_llama_cpp(model: Any, threads: int, folder: Path) -> Timers:
    """Each kind of work has the settings that are the fastest for it."""
    llama_peer.write_q8_0(model, file := folder / "model.gguf")
    candidates = {
        settings: timers_of(partial(llama_peer.Decoder, file, threads, settings=settings))
        for settings in llama_peer.SETTINGS
    }
    timers = {}
    for work in WORKS:
        best = min(candidates, key=lambda x: min(candidates[x][work]() for _ in range(2)))
        print(f"llama.cpp {work}: {best[0]}, with keys and values in {best[1]}")
        timers[f"llama.cpp {work}"] = candidates[best][work]
    return timers


def take_turns(timers: Timers, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            times[name].append(timers[name]())
    return times


def report(times: dict[str, list[float]], model: Any) -> None:
    def show(what: str, ratio: Callable[[dict[str, float]], float]) -> None:
        rounds = (dict(zip(times, row, strict=True)) for row in zip(*times.values(), strict=True))
        low, middle, high = statistics.quantiles(map(ratio, rounds))
        print(f"  {what:<52}{middle:.2f} ({low:.2f} to {high:.2f})")

    config, weights = model.config, sum(x.nbytes for x in model.parameters())
    entry = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    print(
        f"\nThe memory gives {1e-9 / statistics.median(times['byte']):.1f} GB/s. Tokens a second:"
    )
    for name in sorted(times.keys() - {"byte"}):
        print(f"  {name:<52}{1 / statistics.median(times[name]):.1f}")
    print("The median ratio in a round, and its quartiles:")
    show("f32 decoding / transformers", lambda t: t["transformers decoding"] / t["f32 decoding"])
    show("f32 decoding / what the memory allows", lambda t: weights * t["byte"] / t["f32 decoding"])
    for work in WORKS:
        show(f"int8 {work} / llama.cpp", lambda t: t[f"llama.cpp {work}"] / t[f"int8 {work}"])
    show(
        "int8 decoding / what the memory allows",
        lambda t: weights / 4 * t["byte"] / t["int8 decoding"],
    )
    for x in ("f32", "int8"):
        show(
            f"{x} extra time at {LONG:,} tokens / reading the cache",
            lambda t: (t[f"{x} long"] - t[f"{x} decoding"]) / (LONG - NEW // 2) / entry / t["byte"],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if (threads := options.threads) < 1 or options.rounds < 2:
        parser.error("give 1 or more threads, and 2 or more rounds")
    if lacking := llama_peer.instructions_lacking():
        parser.error(
            f"llama.cpp was built without this CPU's {', '.join(lacking)}, so it is not at its "
            "best. Remove .venv/llama, and `make bench-generation` builds it for this CPU."
        )
    torch.set_num_threads(threads)
    print(f"{MODEL} on {host().cpu}, {threads} thread(s)")
    model = causal_model(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        timers = with_transformers(model) | with_stepwell("f32", threads, Path(folder))
        timers["byte"] = lambda: 1 / memory_bandwidth(threads)
        timers |= with_stepwell("int8", threads, Path(folder))
        timers |= with_llama_cpp(model, threads, Path(folder))
        report(take_turns(timers, options.rounds), model)


if __name__ == "__main__":
    main()
