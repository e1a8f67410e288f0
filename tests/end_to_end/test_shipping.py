"""MiniLM's architecture, from a Hugging Face folder to a C program and to Ray's workers."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from support import assert_close_overall, randomised, run_command

import stepwell
from stepwell.compiler.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["[PAD]", "[UNK]", "steps", "lead", "down", "to", "the", "water"]
ON_RAY = """
import pathlib, runpy, sys, numpy, ray, stepwell
example, *arguments, temporary = sys.argv[1:]
sys.argv[1:] = arguments
small = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**9}
ray.init("local", _temp_dir=temporary, **small)
assert ray.util.get_node_ip_address() == "127.0.0.1"
runpy.run_path(example, run_name="__main__")

@ray.remote(num_cpus=0)
class Worker:
    def memory(self, f):
        f(*[numpy.ones((1, 3), "i8")] * 3)
        assert "torch" not in sys.modules
        facts = pathlib.Path("/proc/self/smaps").read_text().partition("minilm.stepwell")[2]
        self.f = f
        return {name: int(facts.split(f"\\n{name}:")[1].split()[0]) for name in ("Rss", "Pss")}

function = stepwell.load(sys.argv[1], verify=False, mmap=True)
workers = [Worker.remote() for _ in range(2)]
first, second = (ray.get(worker.memory.remote(function)) for worker in workers)
assert second["Rss"] > 40_000 and second["Pss"] <= second["Rss"] / 2, second
"""


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return randomised(transformers.BertModel(config))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("minilm"))
    outputs = "-o", folder / "minilm.stepwell", "--c", folder, "--name", "minilm"
    assert run_command(main, "compile", folder, *outputs).status == 0
    return folder


@torch.no_grad()
def embedding(model, ids):
    ids = torch.tensor([ids])
    states = model(ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0).last_hidden_state
    return torch.nn.functional.normalize(states.sum(1))[0]


def test_the_c_example_agrees_with_python_and_pytorch_on_any_number_of_threads(model, folder):
    program, ids = folder / "embed", torch.randint(30000, [70]).tolist()
    sources = EXAMPLES / "embed.c", folder / "minilm.o"
    subprocess.run(["cc", "-I", folder, *sources, "-lm", "-lpthread", "-o", program], check=True)

    def run(threads, tokens):
        command = [program, folder / "minilm.weights", *map(str, [threads, *tokens])]
        return subprocess.run(command, capture_output=True, text=True)

    (output,) = {run(threads, ids).stdout for threads in (1, 2, 5)}
    actual = torch.tensor(list(map(float, output.split())))
    assert_close_overall(actual, embedding(model, ids))
    in_python = embedding(stepwell.load(folder / "minilm.stepwell"), ids)
    torch.testing.assert_close(actual, in_python, rtol=0, atol=1e-7)
    failed = run(2, [99999])
    assert (failed.returncode, "out of range: 99999" in failed.stderr) == (1, True)


def test_the_ray_example_embeds_every_line_and_workers_share_the_weights(model, folder, tmp_path):
    vocabulary = {word: n for n, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(WORDS[2:], 1 + n % 6)) for n in range(1100)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))

    # Ray stays on loopback. Without this file it would query the clouds' metadata servers.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    files = folder / "minilm.stepwell", "corpus.txt", "out", "--tokenizer", "tokenizer.json"
    with tempfile.TemporaryDirectory() as short:  # for the paths of its sockets
        command = [sys.executable, "-c", ON_RAY, EXAMPLES / "embed_with_ray.py", *files, short]
        environment = os.environ | settings | {"HOME": str(tmp_path)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)

    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows[::150]:
        expected = embedding(model, tokenizer.encode(row["text"]).ids)
        assert_close_overall(torch.tensor(row["embedding"]), expected)
