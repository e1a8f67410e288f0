"""llama.cpp as a peer: a Llama's weights in its Q8_0 format, and its own benchmark on them."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def write_q8_0(model: Any, path: Path) -> None:
    """The file has no tokenizer, since llama-bench draws its tokens at random."""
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


def seconds_per_token(path: Path, threads: int, prompt: int = 0, new: int = 0) -> float:
    """With or without flash attention, whichever is faster. Each has a run to warm up."""
    options = {"-m": path, "-t": threads, "-p": prompt, "-n": new, "-fa": "0,1", "-r": 1}
    command = ["llama-bench", "-o", "json", *(str(x) for pair in options.items() for x in pair)]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / max(result["avg_ts"] for result in results)
