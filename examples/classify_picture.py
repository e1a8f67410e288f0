"""Says what pictures show, with a compiled ResNet-50.

Run it with `make classify` on two sample photographs, or give your own as arguments.
"""

import argparse
import time

import torch
import transformers
from PIL import Image

import stepwell

GUESSES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
    options = parser.parse_args()
    try:
        pictures = [Image.open(path).convert("RGB") for path in options.pictures]
        processor = transformers.AutoImageProcessor.from_pretrained(options.model)
        model = transformers.AutoModelForImageClassification.from_pretrained(options.model)
    except OSError as error:
        parser.error(str(error))

    batches = [processor(picture, return_tensors="pt").pixel_values for picture in pictures]
    classify = stepwell.compile(model, (batches[0],))

    for path, pixels in zip(options.pictures, batches, strict=True):
        classify(pixels)  # the first call maps its memory and starts the threads
        start = time.perf_counter()
        logits = classify(pixels).logits
        seconds = time.perf_counter() - start
        with torch.no_grad():
            expected = model(pixels).logits
        error = (logits - expected).abs().max() / expected.abs().max()

        print(f"{path}: {seconds * 1e3:.0f} ms, and within {error:.0e} of PyTorch")
        for probability, label in zip(*logits[0].softmax(-1).topk(GUESSES), strict=True):
            print(f"  {probability:6.1%}  {model.config.id2label[int(label)]}")


if __name__ == "__main__":
    main()
