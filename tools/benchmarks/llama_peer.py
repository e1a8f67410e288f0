"""llama.cpp as a peer: a Llama in the formats of its own quantiser, and ways to run it."""

import ctypes
import re
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from llvmlite.binding import get_host_cpu_features

from stepwell.integrations.generation.decoder import shared_length

# The instructions that llama.cpp has kernels for: LLVM's name for each, and its own.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avxvnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "neon": "NEON",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
# The format that each of Stepwell's precisions is compared with.
FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
# The attention, and the type of the keys and values. The fastest depends on the work and the CPU.
SETTINGS = [
    *product(["flash attention"], ["Q8_0", "F16", "F32"]),
    *product(["plain attention"], ["F16", "F32"]),
]
DEFAULT_SETTINGS = "flash attention", "F16"


def require_native_build() -> None:
    """Exits if llama.cpp was built without instructions that this CPU has."""
    built = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    present = get_host_cpu_features()
    if lacking := [
        name for x, name in _INSTRUCTIONS.items() if present.get(x) and name not in built
    ]:
        raise SystemExit(
            f"llama.cpp was built without this CPU's {', '.join(lacking)}, so it is not at its "
            "best. Remove .venv/llama, and `make .venv/llama` builds it for this CPU."
        )


def quantised(model: Any, formats: Iterable[str], folder: Path) -> dict[str, Path]:
    """Writes a file in each format, as `llama-quantize` makes it from float32 by default."""
    if (kind := model.config.model_type) != "llama":
        raise SystemExit(f"Only a Llama can be written for llama.cpp, and this model is a {kind}.")
    files = {name: folder / f"{name}.gguf" for name in formats}
    set_verbose(False)
    with tempfile.TemporaryDirectory() as scratch:
        _write_float32(model, source := Path(scratch, "model.gguf"))
        for name, file in files.items():
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = gguf.LlamaFileType[f"MOSTLY_{name}"]
            if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp cannot quantise the model to {name}")
    return files


def weight_bytes_of_a_step(file: Path) -> int:
    """The bytes of all weights but an embedding table that the output does not share."""
    sizes = {x.name: int(x.n_bytes) for x in gguf.GGUFReader(file).tensors}
    return sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)


def cache_bytes_of_a_token(config: Any, settings: tuple[str, str]) -> float:
    """The bytes of one token's keys and values in all layers."""
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    block_numbers, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[settings[1]]]
    return numbers * block_bytes / block_numbers


def _write_float32(model: Any, path: Path) -> None:
    """The file has no tokenizer, since the benchmarks give tokens."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(base := config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.rope_parameters["rope_type"] != "default":  # as Llama 3 slows its low frequencies
        plain = base ** -np.linspace(0, 1, config.head_dim // 2, endpoint=False)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for ours, parameter in model.named_parameters():  # a tied weight comes once
        array = parameter.detach().numpy()
        if ours.split(".")[-2] in ("q_proj", "k_proj"):
            array = _with_rotated_pairs_adjacent(array, config.head_dim)
        writer.add_tensor(names.get_name(ours, try_suffixes=[".weight", ".bias"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_rotated_pairs_adjacent(rows: np.ndarray, head: int) -> np.ndarray:
    return rows.reshape(-1, 2, head // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


@cache
def _loaded(path: Path) -> llama_cpp.Llama:
    return llama_cpp.Llama(str(path), n_ctx=32, verbose=False)


def _context(path: Path, threads: int, settings: tuple[str, str], **more: int) -> Any:
    """A new context on the file's weights. `more` are fields of `llama_context_params`."""
    options = llama_cpp.llama_context_default_params()
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type, options.no_perf = int(settings[0] == "flash attention"), True
    options.type_k = options.type_v = gguf.GGMLQuantizationType[settings[1]].value
    for name, value in more.items():
        setattr(options, name, value)
    if not (context := llama_cpp.llama_init_from_model(_loaded(path).model, options)):
        raise RuntimeError(f"llama.cpp cannot run {path.name} with {settings}")
    return context


class Decoder:
    """One sequence, with the methods of Stepwell's decoder. It calls the C interface directly."""

    def __init__(
        self, path: Path, threads: int, room: int, settings: tuple[str, str], **more: int
    ) -> None:
        self._context = _context(path, threads, settings, n_ctx=room, n_batch=room, **more)
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._vocabulary = _loaded(path).n_vocab()
        self.tokens: list[int] = []

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        del self.tokens[shared_length(self.tokens, prompt[:-1]) :]
        llama_cpp.llama_memory_seq_rm(self._memory, 0, len(self.tokens), -1)
        return self._take(prompt[len(self.tokens) :])

    def append(self, token: int) -> np.ndarray:
        return self._take([token])

    def _take(self, tokens: Sequence[int]) -> np.ndarray:
        array, context = (ctypes.c_int32 * len(tokens))(*tokens), self._context
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        self.tokens += tokens
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))


class RepeatingDecoder(Decoder):
    """Fills a long context at once, with copies of the keys and values of a short prompt.

    A step then does all the work of that context, but its logits mean nothing.
    """

    def __init__(self, path: Path, threads: int, room: int, settings: tuple[str, str]) -> None:
        super().__init__(path, threads, room, settings, n_seq_max=2, kv_unified=True)

    def fill(self, prompt: Sequence[int], copies: int) -> None:
        self.go_to(prompt)
        size = llama_cpp.llama_state_seq_get_size(self._context, 0)
        llama_cpp.llama_state_seq_get_data(
            self._context, state := (ctypes.c_uint8 * size)(), size, 0
        )
        for _ in range(1, copies):  # each is read into sequence 1, and moved to the end of 0
            if not llama_cpp.llama_state_seq_set_data(self._context, state, size, 1):
                raise RuntimeError("llama.cpp cannot restore its cache")
            llama_cpp.llama_memory_seq_add(self._memory, 1, -1, -1, len(self.tokens))
            llama_cpp.llama_memory_seq_cp(self._memory, 1, 0, -1, -1)
            llama_cpp.llama_memory_seq_rm(self._memory, 1, -1, -1)
            self.tokens += prompt


class Batch:
    """A call gives `count` greedy tokens after each prompt. All sequences advance together."""

    def __init__(
        self,
        path: Path,
        threads: int,
        prompts: Sequence[Sequence[int]],
        count: int,
        settings: tuple[str, str],
    ) -> None:
        self._prompts, self._count = prompts, count
        room = len(prompts) * (max(map(len, prompts)) + count)
        self._context = _context(path, threads, settings, n_ctx=room, n_seq_max=len(prompts))
        self._vocabulary = _loaded(path).n_vocab()
        self._batch = llama_cpp.llama_batch_init(sum(map(len, prompts)), 0, 1)

    def __call__(self) -> list[list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        sequences, new = list(map(list, self._prompts)), self._prompts
        for _ in range(self._count):
            self._take(sequences, new)
            logits = llama_cpp.llama_get_logits(self._context)
            rows = np.ctypeslib.as_array(logits, (len(sequences), self._vocabulary))
            new = rows.argmax(1)[:, None].tolist()
            for sequence, token in zip(sequences, new, strict=True):
                sequence += token
        return [sequence[-self._count :] for sequence in sequences]

    def _take(self, sequences: Sequence[Sequence[int]], new: Sequence[Sequence[int]]) -> None:
        batch, n = self._batch, 0
        for number, (sequence, tokens) in enumerate(zip(sequences, new, strict=True)):
            for position in range(len(sequence) - len(tokens), len(sequence)):
                batch.token[n], batch.pos[n] = sequence[position], position
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, number
                batch.logits[n], n = position == len(sequence) - 1, n + 1
        batch.n_tokens = n
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
