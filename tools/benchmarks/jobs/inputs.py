"""The models and the inputs of the jobs. Every engine gets the same."""

import ast
import random
import sysconfig
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
THREADS = 2
T5_SOURCE, T5_NEW, SMOL_PROMPT, SMOL_NEW = 100, 48, 16, 128
_ROOT = Path(__file__).parents[3]
_FEWEST_WORDS = 25

# Does the whole job, and gives the tokens or the embeddings.
Work: TypeAlias = Callable[[], Any]


def paragraphs(count: int) -> list[str]:
    """From the docstrings of Python's standard library."""
    found: dict[str, None] = {}
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for words in map(str.split, (ast.get_docstring(node) or "").split("\n\n")):
                    if len(words) >= _FEWEST_WORDS and ">>>" not in words:
                        found[" ".join(words)] = None
    return random.Random(0).sample(list(found), count)


def prompts(model: str, count: int, length: int) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(model), paragraphs(8 * count)
    joined = [" ".join(texts[n::count]) for n in range(count)]
    return tokenizer(joined, truncation=True, max_length=length)["input_ids"]


def recording() -> np.ndarray:
    """Half a minute of a telephone call, at 16 kHz."""
    with wave.open(str(_ROOT / ".venv/media/pyannote/audio/sample/sample.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(1 << 15)
