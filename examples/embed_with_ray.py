"""Embeds each line of a large text file with Ray Data, and writes Parquet files.

    pip install ".[ray]" tokenizers
    stepwell compile sentence-transformers/all-MiniLM-L6-v2 -o minilm.stepwell
    python examples/embed_with_ray.py minilm.stepwell corpus.txt embeddings

The function is pickled to the actors, which need no PyTorch. Those on one host share its weights.
For a cluster, set RAY_ADDRESS, and compile with a --target that all of its machines can run.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
from tokenizers import Tokenizer

import stepwell

MOST_TOKENS, LINES_PER_CALL, LINES_PER_BATCH = 256, 16, 512
Batch = dict[str, np.ndarray]


class Embedder:
    def __init__(self, model: Callable[..., Any], tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        # Lines of like length go together, so that little work is spent on padding.
        texts = np.array(sorted(batch["text"], key=len), object)
        for start in range(0, len(texts), LINES_PER_CALL):
            some = texts[start : start + LINES_PER_CALL]
            yield {"text": some, "embedding": self.embed(list(some))}

    def embed(self, texts: list[str]) -> np.ndarray:
        rows = [(x.ids, x.attention_mask, x.type_ids) for x in self.tokenizer.encode_batch(texts)]
        ids, mask, segments = np.array(rows, np.int64).swapaxes(0, 1)
        output = self.model(input_ids=ids, attention_mask=mask, token_type_ids=segments)
        sums = output.last_hidden_state.sum(axis=1, where=mask[..., None] == 1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a .stepwell file")
    parser.add_argument("text", type=Path, help="a file with one text on each line, or a folder")
    parser.add_argument("output", type=Path, help="a folder")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--tokenizer", default=name, help="a model's name, or a tokenizer.json")
    parser.add_argument("--actors", type=int, help="default: one for each core")
    options = parser.parse_args()

    is_file = Path(options.tokenizer).is_file()
    tokenizer = (Tokenizer.from_file if is_file else Tokenizer.from_pretrained)(options.tokenizer)
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    model = stepwell.load(options.model, threads=1, mmap=True)

    ray.init(ignore_reinit_error=True)
    actors = options.actors or int(ray.cluster_resources()["CPU"])
    lines = ray.data.read_text(str(options.text.resolve()))
    embedded = lines.repartition(target_num_rows_per_block=LINES_PER_BATCH).map_batches(
        Embedder,
        fn_constructor_args=(model, tokenizer),
        batch_size=LINES_PER_BATCH,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=0,  # or there would be no core left to read and to write on
    )
    embedded.write_parquet(str(options.output.resolve()))


if __name__ == "__main__":
    main()
