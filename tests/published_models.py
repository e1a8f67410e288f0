"""Small models with random weights, saved as published ones are."""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from support import randomised

TEXTS = ["The water is cool in the dry season", "A well", "Is it deep", "the " * 40]
WORDS = "the water is cool in dry season a well it deep stepwell keeps its through . ?"
SMALL_BERT = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
TIMM = Path(__file__).parents[1] / ".venv" / "timm"


def bert_tokenizer(**options):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    return hf.BertTokenizer({name: n for n, name in enumerate(names)}, **options)


def saved_bert(folder, kind, **options):
    randomised(kind(hf.BertConfig(**SMALL_BERT | options))).save_pretrained(folder)
    bert_tokenizer(model_max_length=64).save_pretrained(folder)
    return folder


def saved_embedder(folder, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bert = saved_bert(folder / "bert", hf.BertModel, **options)
    encoder = modules.Transformer(str(bert), max_seq_length=20)
    parts = encoder, modules.Pooling(16), modules.Dense(16, 8), modules.Normalize()
    SentenceTransformer(modules=parts).save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


@contextmanager
def timm_importable():
    """Beside a PyTorch without CUDA, torchvision lacks two operators that its import refers to."""
    if torch.version.cuda is None and not hasattr(torch.ops.torchvision, "nms"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    with patch.object(sys, "path", [*sys.path, str(TIMM)]):
        yield
