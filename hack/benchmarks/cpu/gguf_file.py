"""A Llama checkpoint as a GGUF file, with no vocabulary: every contender is given token IDs."""

import hashlib
import os
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "specrelease" / "gguf"


def gguf_of(folder, kind):
    """`kind` is one of ggml's types, such as F16 or Q8_0. The file is written once."""
    path = CACHE / f"{hashlib.sha256(bytes(folder)).hexdigest()[:16]}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        _write(folder, gguf.GGMLQuantizationType[kind], partial := path.with_suffix(".part"))
        partial.rename(path)
    return path


def _write(folder, kind, path):
    config, writer = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # ggml rotates neighbouring dimensions, and transformers the two halves of a head.
                halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            held = kind if tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
            renamed = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(renamed, _encode(tensor, held), raw_dtype=held)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _encode(tensor, kind):
    # The library's own conversions to these are much slower.
    if dtype := {"F16": torch.float16, "BF16": torch.bfloat16}.get(kind.name):
        return tensor.to(dtype).view(torch.uint8).numpy()
    return gguf.quantize(tensor.float().numpy(), kind)
