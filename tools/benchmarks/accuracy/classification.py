"""How often a classifier of pictures names the class that it names in float32."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import photographs
import transformers
from outputs import Task
from workloads import FirstOutput

MODEL = "microsoft/resnet-50"


def compare(options: argparse.Namespace) -> None:
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)

    def pixels(files: Sequence[Path], count: int) -> list[np.ndarray]:
        pictures = photographs.pictures(files, count)
        return [processor(x, return_tensors="np").pixel_values for x in pictures]

    def describe(files: Sequence[Path], count: int) -> str:
        crops = max(count - len(files), 0)
        return f"{count - crops} photographs" + f" and {crops} seeded crops of them" * bool(crops)

    (scored, held_out), count = photographs.split(options.pictures), options.count
    classifier = transformers.AutoModelForImageClassification.from_pretrained(MODEL)
    model = FirstOutput(classifier, "pixel_values").eval()
    task = Task(model, pixels(scored, count), pixels(held_out, count // 2))
    print(f"\n{MODEL} on {describe(scored, count)}.")
    print(f"NNCF calibrates on others: {describe(held_out, count // 2)}.")
    print(f"{'Against float32':<22}{'same top-1':>12}{'error of the logits':>21}", flush=True)
    expected = task.in_float32()
    precisions = options.precisions or ["bf16", "int8"]
    for name, logits in task.in_each_engine(precisions, options.threads):
        same = f"{np.sum(logits.argmax(1) == expected.argmax(1))} of {count}"
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        print(f"  {name:<20}{same:>12}{error:21.4f}", flush=True)
