import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from support import randomised

ROOT = Path(__file__).parents[2]


def test_without_the_hub_the_demo_says_so_and_runs_its_own_model(tmp_path):
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    command = [sys.executable, ROOT / "examples/semantic_search.py"]
    output = subprocess.run(command, env=offline, capture_output=True, text=True, check=True).stdout
    assert "hub cannot be reached" in output
    scores = [float(score) for score in re.findall(r"^ +(-?\d\.\d{3})  ", output, re.MULTILINE)]
    assert len(scores) == 6
    assert scores == sorted(scores, reverse=True)
    differences = re.findall(r"^ +[16] x \d+ +(\S+) +\S+ ms +\S+ ms$", output, re.MULTILINE)
    assert len(differences) == 2
    assert max(map(float, differences)) < 1e-4


def test_the_example_shows_all_five_rewrites(capsys):
    runpy.run_path(ROOT / "examples/five_rewrites.py", run_name="__main__")
    output = capsys.readouterr().out
    assert len(set(re.findall(r"five_rewrites.py:\d+: (\S+) applied", output))) == 5
    assert float(output.split()[-1]) < 1e-5


def test_the_example_classifies_a_picture_as_pytorch_does(tmp_path, capsys, monkeypatch):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5
    )
    model = randomised(transformers.ResNetForImageClassification(config))
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))
    picture.save(path := tmp_path / "noise.png")

    monkeypatch.setattr(sys, "argv", ["classify_picture.py", str(path), "--model", str(tmp_path)])
    runpy.run_path(ROOT / "examples/classify_picture.py", run_name="__main__")
    best = model(**processor(picture, return_tensors="pt")).logits[0].topk(3).indices
    assert re.findall(r"LABEL_(\d)", capsys.readouterr().out) == [str(int(n)) for n in best]


def test_the_example_adds_a_rewrite_in_under_40_lines(capsys):
    names = runpy.run_path(file := ROOT / "examples/own_rewrite.py")
    assert len(file.read_text().splitlines()) < 40
    assert [remark.applied for remark in names["f"].remarks[:2]] == [True, False]
    assert "aten.silu %x" in names["f"].stages["form-silu"]
    assert "agree with eager" in capsys.readouterr().out
