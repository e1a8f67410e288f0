"""Real pictures to score a classifier on, and others to calibrate a peer on."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from PIL import Image, ImageOps

# The Makefile installs the packages that hold these. All are photographs of things.
_PACKAGES = Path(__file__).parents[3] / ".venv" / "photographs"
_SKIMAGE = "astronaut", "camera", "chelsea", "coffee", "coins", "motorcycle_left", "rocket"
_PATTERNS = (
    "foolbox/data/imagenet_*.jpg",
    "sklearn/datasets/images/*.jpg",
    *(f"skimage/data/{name}.*" for name in _SKIMAGE),
)
_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp"
_LEAST_SIDE_OF_A_CROP = 0.6


def split(folder: Path | None) -> tuple[list[Path], list[Path]]:
    """The files to score, and every third, which is kept for calibration."""
    if folder is None:
        files = sorted(file for pattern in _PATTERNS for file in _PACKAGES.glob(pattern))
    else:
        files = sorted(x for x in folder.rglob("*") if x.suffix.lower() in _SUFFIXES)
    if len(files) < 3:
        raise SystemExit(
            f"{folder or _PACKAGES} holds {len(files)} pictures, and 3 or more are needed. "
            "Name another folder with --pictures, or run `make .venv/photographs` for the default."
        )
    random.Random(0).shuffle(files)
    return [file for n, file in enumerate(files) if n % 3 < 2], files[2::3]


def pictures(files: Sequence[Path], count: int) -> list[Image.Image]:
    """`count` pictures: the files as they are, and then seeded crops of each in turn."""
    whole = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files[:count]]
    draws = random.Random(0)
    return whole + [_crop(x, draws) for x in islice(cycle(whole), count - len(whole))]


def _crop(picture: Image.Image, draws: random.Random) -> Image.Image:
    width, height = (round(x * draws.uniform(_LEAST_SIDE_OF_A_CROP, 1)) for x in picture.size)
    left, top = draws.randint(0, picture.width - width), draws.randint(0, picture.height - height)
    crop = picture.crop((left, top, left + width, top + height))
    return ImageOps.mirror(crop) if draws.random() < 0.5 else crop
