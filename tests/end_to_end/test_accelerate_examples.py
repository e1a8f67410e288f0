"""The examples of `accelerate` on published models, for `make sweep`. They download 1.5 GB."""

import re
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
from published_models import timm_importable

ROOT = Path(__file__).parents[2]
PICTURE = ROOT / ".venv/media/sklearn/datasets/images/flower.jpg"
RECORDING = ROOT / ".venv/media/pyannote/audio/sample/sample.wav"
NUMBER = r"\d+\.\d+"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples/accelerate").glob("*.py")), ids=lambda x: x.stem
)
def test_an_example_prints_what_it_does_without_stepwell(example, capsys):
    def printed():
        with patch("sys.argv", ["", str(RECORDING if "speech" in example.stem else PICTURE)]):
            runpy.run_path(str(example))
        text = capsys.readouterr().out
        return re.sub(NUMBER, "", text), list(map(float, re.findall(NUMBER, text)))

    if example.stem == "timm_model":
        with timm_importable():
            import timm  # noqa: F401
    words, numbers = printed()
    with patch("stepwell.accelerate", lambda model: model):
        assert words.strip() and printed() == (words, pytest.approx(numbers, abs=1e-4))
