"""Small causal models with random weights, their tokenizers, and the text of transformers."""

import torch
import transformers as hf
from support import randomised
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT = 160
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SMALL = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<end>", eos_token="<end>", chat_template=TEMPLATE
    )


def saved(folder, kind, tokenizer=byte_tokenizer, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SMALL | options)
    model = hf.AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        if not list(module.buffers()):  # a buffer that is named "bias" may be a mask
            randomised(module)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def theirs(folder, text, count):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text)["input_ids"] or [256]])
    mask = torch.ones_like(ids)
    greedy = {"do_sample": False, "num_beams": 1, "tokenizer": tokenizer}
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=count, **greedy)
    before, after = (tokenizer.decode(x[0], skip_special_tokens=True) for x in (ids, tokens))
    return after[len(before) :]


def word_tokenizer():
    """Its text shows every token, where that of bytes has many replacement characters."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(SMALL["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words)


def words(count):
    return " ".join(f"w{(7 * n + 3) % 256}" for n in range(count))
