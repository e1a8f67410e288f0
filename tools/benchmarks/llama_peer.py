"""llama.cpp as a peer: a Llama's weights in its Q8_0 format, and the work to time on them."""

import ctypes
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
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
# The attention, and the type of the keys and values. The fastest depends on the work and the CPU.
SETTINGS = [
    *product(["flash attention"], ["Q8_0", "F16", "F32"]),
    *product(["plain attention"], ["F16", "F32"]),
]


def instructions_lacking() -> list[str]:
    """Those that this CPU has and that the installed llama.cpp was built without."""
    built = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    present = get_host_cpu_features()
    return [name for x, name in _INSTRUCTIONS.items() if present.get(x) and name not in built]


def write_q8_0(model: Any, path: Path) -> None:
    """The file has no tokenizer, since the benchmark gives tokens."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for ours, parameter in model.named_parameters():  # a tied weight comes once
        name, array = names.get_name(ours, try_suffixes=[".weight"]), parameter.detach().numpy()
        if ours.endswith(("q_proj.weight", "k_proj.weight")):
            array = _with_rotated_pairs_adjacent(array, config.head_dim)
        kind = gguf.GGMLQuantizationType["Q8_0" if array.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_rotated_pairs_adjacent(rows: np.ndarray, head: int) -> np.ndarray:
    return rows.reshape(-1, 2, head // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


class Decoder:
    """One sequence, with the methods of Stepwell's decoder. It calls the C interface directly."""

    def __init__(self, path: Path, threads: int, room: int, settings: tuple[str, str]) -> None:
        attention, cache = settings
        kind = gguf.GGMLQuantizationType[cache].value
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=room,
            n_batch=room,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=attention == "flash attention",
            type_k=kind,
            type_v=kind,
            no_perf=True,
            verbose=False,
        )
        self._vocabulary = self._llama.n_vocab()
        self.tokens: list[int] = []

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        del self.tokens[shared_length(self.tokens, prompt[:-1]) :]
        memory = llama_cpp.llama_get_memory(self._llama.ctx)
        llama_cpp.llama_memory_seq_rm(memory, 0, len(self.tokens), -1)
        return self._take(prompt[len(self.tokens) :])

    def append(self, token: int) -> np.ndarray:
        return self._take([token])

    def _take(self, tokens: Sequence[int]) -> np.ndarray:
        array, context = (ctypes.c_int32 * len(tokens))(*tokens), self._llama.ctx
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        self.tokens += tokens
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))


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
        self._llama = llama_cpp.Llama(str(path), n_ctx=32, verbose=False)
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.no_perf = len(prompts), True
        options.n_ctx = len(prompts) * (max(map(len, prompts)) + count)
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(settings[0] == "flash attention")
        options.type_k = options.type_v = gguf.GGMLQuantizationType[settings[1]].value
        self._context = llama_cpp.llama_init_from_model(self._llama.model, options)
        self._batch = llama_cpp.llama_batch_init(sum(map(len, prompts)), 0, 1)

    def __call__(self) -> list[list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        sequences, new = list(map(list, self._prompts)), self._prompts
        for _ in range(self._count):
            self._take(sequences, new)
            logits = llama_cpp.llama_get_logits(self._context)
            rows = np.ctypeslib.as_array(logits, (len(sequences), self._llama.n_vocab()))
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
