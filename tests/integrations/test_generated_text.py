"""From prompts to tokens, and from tokens to streamed text, against the tokenizer's own."""

import json
import random
from itertools import chain
from unittest.mock import patch

import pytest
import transformers as hf
from causal_models import byte_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stepwell.integrations.generation.text import messages_of, pieces_of, tokens_of
from stepwell.integrations.huggingface.pretrained import tokenizer_of

WORDS = ["▁say", "▁and", "▁blue", "▁", ".", "a", "▁n", "'", "t", "s", "▁'", "ve", ","]


def fallback_tokenizer(**options):
    """As Llama 2's: words, a mark for the space, and single bytes for everything else."""
    names = ["<unk>", "<end>", *WORDS, *(f"<0x{n:02X}>" for n in range(256))]
    core = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", **options)


def word_tokenizer(names, decoder):
    vocabulary = {name: n for n, name in enumerate(["<end>", "a", *names])}
    core = Tokenizer(models.WordLevel(vocabulary, "a"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoder
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


JOINED = decoders.Sequence(
    [decoders.Replace("_", " "), decoders.Fuse(), decoders.Replace("@@ a", "a")]
)
TOKENIZERS = {
    "bytes": byte_tokenizer,
    "byte fallback": fallback_tokenizer,
    "clean-up": lambda: fallback_tokenizer(clean_up_tokenization_spaces=True),
    "word pieces": lambda: word_tokenizer(["do", "##ing", ".", "n't"], decoders.WordPiece()),
    "word ends": lambda: word_tokenizer(["un", "do</w>", ".</w>"], decoders.BPEDecoder()),
    "joined words": lambda: word_tokenizer(["un@@_", "a_"], JOINED),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_pieces_are_the_text_of_all_tokens(kind):
    tokenizer, draw = TOKENIZERS[kind](), random.Random(0)
    characters = [tokenizer(x)["input_ids"][-len(x.encode()) :] for x in "水é\n \ufffd"]
    single = [*range(min(len(tokenizer), 15)), tokenizer.eos_token_id]
    parts = [*characters, *(x[:1] for x in characters), *([n] for n in single)]
    for _ in range(400):
        before, tokens = ([*chain(*draw.choices(parts, k=draw.randrange(n)))] for n in (5, 14))
        old, new = (
            tokenizer.decode(x, skip_special_tokens=True) for x in (before, before + tokens)
        )
        pieces = list(pieces_of(tokenizer, before, tokens))
        assert "".join(pieces) == new[len(old) :], (before, tokens)
        assert all(pieces)


def test_a_character_is_streamed_when_it_is_whole():
    tokenizer = byte_tokenizer()
    assert list(pieces_of(tokenizer, [], tokenizer("aé 水")["input_ids"])) == ["a", "é", " ", "水"]


def test_a_run_of_bytes_is_streamed_when_it_has_ended():
    tokenizer = fallback_tokenizer()
    before, whole = (tokenizer(x)["input_ids"] for x in ("say 井戸", "say 井戸水 and blue"))
    assert list(pieces_of(tokenizer, before, whole[len(before) :])) == ["水 and", " blue"]


def test_the_work_for_a_token_does_not_grow_with_the_text():
    tokenizer = fallback_tokenizer()
    tokens = tokenizer("say 水 and " * 50)["input_ids"]
    with patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        list(pieces_of(tokenizer, [], tokens))
    assert max(len(call.args[0]) for call in decode.call_args_list) < 12


class ChatInCode(hf.PreTrainedTokenizerFast):
    """As mistral-common's tokenizer: it has no template, and no text gives its control tokens."""

    def apply_chat_template(self, conversation, tokenize=True, return_dict=True, **_):
        assert tokenize and not return_dict
        return [256, *self(conversation[0]["content"])["input_ids"], 256]


@pytest.mark.parametrize(
    ("files", "is_chat"),
    [
        ({}, True),
        ({"tokenizer_config.json": {}}, False),
        ({"tokenizer_config.json": {"chat_template": "Hi"}}, True),
        ({"tokenizer_config.json": {}, "chat_template.jinja": "Hi"}, True),
    ],
)
def test_a_chat_format_in_code_is_used_unless_the_model_is_a_base_model(files, is_chat, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    in_code = ChatInCode(tokenizer_object=byte_tokenizer().backend_tokenizer)
    with patch.object(hf.AutoTokenizer, "from_pretrained", return_value=in_code):
        tokens = tokens_of(in_code, messages_of("Hi"), tokenizer_of(str(tmp_path))[1])
    assert tokens == [256] * is_chat + in_code("Hi")["input_ids"] + [256] * is_chat
