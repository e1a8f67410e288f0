"""Ranks sentences against a query with all-MiniLM-L6-v2, compiled once for any batch and length.

Run it with `make demo`, or give a query of your own as the argument.
"""

import re
import statistics
import sys
import time
import zlib
from collections.abc import Callable

import huggingface_hub
import torch
import transformers

import stepwell

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The stepwells of Gujarat stored monsoon water for the dry months.",
    "Fusing operators and packing weights speeds up deep learning inference.",
    "She trained all winter to run a faster marathon.",
    "Let the dough rest overnight before you bake it.",
    "A compiler can make a neural network run with less latency on a CPU.",
    "The office network was down for most of the morning.",
]

Batch = dict[str, torch.Tensor]
Tokenizer = Callable[[list[str]], Batch]


def hub_answers() -> bool:
    """One request. `from_pretrained` alone would retry for a minute before it gave up."""
    try:
        url = huggingface_hub.hf_hub_url(MODEL, "config.json")
        huggingface_hub.get_hf_file_metadata(
            url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        )
    except Exception:
        return False
    return True


def pretrained() -> tuple[torch.nn.Module, Tokenizer]:
    cached_only = not hub_answers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=cached_only)
    model = transformers.AutoModel.from_pretrained(MODEL, local_files_only=cached_only)
    return model, lambda texts: dict(
        tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    )


def built_in() -> tuple[torch.nn.Module, Tokenizer]:
    """A small untrained BERT over hashed words. All that it notices is words in common."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=8192,
        hidden_size=192,
        num_hidden_layers=2,
        num_attention_heads=6,
        intermediate_size=384,
    )

    def tokenize(texts: list[str]) -> Batch:
        rows = [
            [1, *(2 + zlib.crc32(w.encode()) % 8190 for w in re.findall(r"\w+", t.lower()))]
            for t in texts
        ]
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row[:512]) for row in rows], batch_first=True
        )
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    return transformers.BertModel(config), tokenize


def embed(model: Callable[..., transformers.utils.ModelOutput], batch: Batch) -> torch.Tensor:
    tokens = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(1))


def milliseconds(model: Callable[..., object], batch: Batch) -> float:
    time.sleep(0.3)  # lets the other engine's threads go to sleep
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        model(**batch)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


@torch.no_grad()
def main(query: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Fetching {MODEL}", flush=True)
    try:
        model, tokenize = pretrained()
    except Exception as error:  # the hub's client fails in many ways when there is no network
        print(f"The Hugging Face hub cannot be reached ({type(error).__name__}).")
        print("Running a small built-in model instead, which ranks by words in common.")
        model, tokenize = built_in()
    model.eval()
    question, documents = tokenize([query]), tokenize(SENTENCES)

    start = time.perf_counter()
    shapes = {name: {0: "batch", 1: "seq"} for name in documents}
    compiled = stepwell.compile(model, kwargs=documents, dynamic_shapes=shapes)
    print(f"Compiled for any batch and length in {time.perf_counter() - start:.1f} s\n\n{query}")

    scores = embed(compiled, documents) @ embed(compiled, question)[0]
    for position in scores.argsort(descending=True):
        print(f"  {scores[position]:6.3f}  {SENTENCES[position]}")

    print("\nbatch x length   largest difference   Stepwell    PyTorch")
    for batch in (question, documents):
        ours, theirs = compiled(**batch).last_hidden_state, model(**batch).last_hidden_state
        print(
            f"{ours.shape[0]:5} x {ours.shape[1]:<6} {(ours - theirs).abs().max():20.1e}"
            f" {milliseconds(compiled, batch):7.1f} ms {milliseconds(model, batch):7.1f} ms"
        )


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or QUERY)
