"""The accuracy of Stepwell's precisions with published weights on real data, beside the peers'."""

import argparse
from importlib import import_module
from pathlib import Path

import torch
from decoders import MODEL
from measure import be_quiet

from stepwell.integrations.huggingface.pretrained import quiet
from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores

# Each is a module, which is imported only if it runs, since it needs its peer.
PARTS = "embeddings", "classification", "perplexity"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=PARTS, metavar="PART", help=", ".join(PARTS))
    add("--precisions", nargs="+", choices=["f32", "bf16", "int8", "int4"])
    add("--pictures", type=Path, metavar="FOLDER", help="a third of them is kept for calibration")
    add("--count", type=int, default=200, help="of pictures, made up with crops if there are fewer")
    add("--model", default=MODEL, help="the Llama for perplexity, by name or folder")
    add("--windows", type=int, default=8, help="the most windows of text for perplexity")
    add("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if min(options.threads, options.windows) < 1 or options.count < 2:
        parser.error("give 1 or more threads and windows, and a count of 2 or more")
    be_quiet()
    torch.set_num_threads(options.threads)
    print(f"On {host().cpu}. Rows that name only a precision are Stepwell's.")
    with torch.no_grad(), quiet():
        for part in options.parts:
            import_module(part).compare(options)


if __name__ == "__main__":
    main()
