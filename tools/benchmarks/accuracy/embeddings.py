"""How close the embeddings of sentences stay to those in float32."""

import argparse
import random

import numpy as np
import texts
import torch
import transformers
from outputs import Task

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids)[0].mean(1)


def compare(options: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sentences = list(dict.fromkeys(texts.sentences()))
    random.Random(0).shuffle(sentences)
    inputs = [tokenizer(x, return_tensors="np").input_ids for x in sentences]
    held_out = len(inputs) // 4
    task = Task(Embedder().eval(), inputs[held_out:], inputs[:held_out], [{1: "seq"}])
    print(f"\n{MODEL} on {len(task.scored)} sentences. NNCF calibrates on {held_out} others.")
    print(f"{'Cosine with float32':<22}{'mean':>10}{'least':>10}", flush=True)
    expected = _normalised(task.in_float32())
    precisions = options.precisions or ["bf16", "int8"]
    for name, embeddings in task.in_each_engine(precisions, options.threads):
        cosines = np.vecdot(_normalised(embeddings), expected)
        print(f"  {name:<20}{cosines.mean():10.6f}{cosines.min():10.6f}", flush=True)


def _normalised(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
