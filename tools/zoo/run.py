"""Compiles published models, once each for all sizes, and compares with eager PyTorch."""

import argparse
import sys
import time

import torch
import transformers
from models import EXHIBITS
from torch.utils import _pytree as pytree

import stepwell

# Of each output's largest value.
TOLERANCE = 1e-4


def visit(name: str) -> bool:
    exhibit = EXHIBITS[name](name)
    model, example = exhibit.model.eval(), exhibit.calls[0]
    shapes = {key: exhibit.axes.get(key) for key in example}
    start = time.perf_counter()
    compiled = stepwell.compile(model, kwargs=example, dynamic_shapes=shapes, cache=False)
    seconds = time.perf_counter() - start

    errors = []
    for call in exhibit.calls:
        outputs = map(pytree.tree_leaves, (compiled(**call), model(**call)))
        for ours, theirs in zip(*outputs, strict=True):
            fits = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            errors.append(
                float((ours - theirs).abs().max() / theirs.abs().max()) if fits else torch.inf
            )
    matches = all(error <= TOLERANCE for error in errors)
    verdict = "matches" if matches else "WRONG"
    print(f"{name}: {verdict}, error {max(errors):.0e}, compiled in {seconds:.0f} s")
    if description := exhibit.describe(compiled(**example)):
        print(f"  {description.strip()!r}")
    return matches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[""], help="parts of names, such as t5")
    parts = parser.parse_args().models
    if unknown := [part for part in parts if not any(part in name for name in EXHIBITS)]:
        parser.error(f"no model {unknown[0]}. There are: {', '.join(EXHIBITS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = 0
    for name in (name for name in EXHIBITS if any(part in name for part in parts)):
        try:
            with torch.no_grad():
                failures += not visit(name)
        except (stepwell.Error, OSError) as error:  # the latter if it cannot be downloaded
            print(f"{name}: {type(error).__name__}: {error}")
            failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
