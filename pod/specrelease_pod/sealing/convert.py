"""A Llama checkpoint as a GGUF file, so that llama.cpp can serve what the other engines do."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from specrelease_api.wire import Json
from specrelease_pod.model_config import (
    Architecture,
    ModelConfig,
    ModelConfigError,
    RopeType,
    parse_config,
)
from specrelease_pod.sealing.sources import Source

_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
}
_STORED = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# llama.cpp knows a way of splitting text only by its name.
_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


class Unconvertible(Exception):
    def __init__(self, why: str) -> None:
        super().__init__(f"{why}; give llama.cpp a GGUF file, made with its own converter")


def convertible(source: Source) -> tuple[ModelConfig, Json, str]:
    """Its configuration, its tokenizer and that tokenizer's name. Raises Unconvertible."""
    document, tokenizer = source.read_json("config.json"), source.read_json("tokenizer.json")
    try:
        config = parse_config(document)
    except ModelConfigError as error:
        raise Unconvertible(str(error)) from None
    if config.architecture is not Architecture.LLAMA:
        raise Unconvertible("only the Llama architecture is converted")
    if config.rope.type is not RopeType.DEFAULT:
        raise Unconvertible("scaled RoPE is not converted")
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    name = _SPLITTERS.get(tuple(step.get("type") for step in steps))
    adds_tokens = (tokenizer.get("post_processor") or {}).get("type") not in (None, "ByteLevel")
    if not name or adds_tokens or tokenizer.get("normalizer") or steps[-1].get("add_prefix_space"):
        raise Unconvertible("only tokenizers like GPT-2's and SmolLM's are converted")
    return config, tokenizer, name


def write_gguf(checkpoint: Path, path: Path, precision: str) -> None:
    source = Source(str(checkpoint), checkpoint, commit=None)
    config, tokenizer, splitter = convertible(source)
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(config.max_positions)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_tokenizer_pre(splitter)
    _add_vocabulary(writer, source, tokenizer, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, weights in _tensors(source):
        if ".q_proj." in name or ".k_proj." in name:
            # The checkpoint rotates a head's two halves, and llama.cpp neighbouring pairs.
            halves = weights.reshape(-1, 2, config.head_dim // 2, *weights.shape[1:])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        fits = weights.ndim == 2 and weights.shape[1] % 32 == 0
        kind = _TYPES[precision if fits else "float32"]
        if known := names.get_name(name, try_suffixes=(".weight", ".bias")):
            writer.add_tensor(known, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, source: Source, tokenizer: Json, rows: int) -> None:
    kinds = gguf.TokenType
    tokens = {id_: (text, kinds.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    padded = [tokens.get(id_, (f"[PAD{id_}]", kinds.UNUSED)) for id_ in range(rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([text for text, _ in padded])
    writer.add_token_types([kind for _, kind in padded])
    special = gguf.SpecialVocab(source.folder, load_merges=True, n_vocab=rows)
    # llama.cpp needs the list, and the writer leaves an empty one out. This pair never occurs.
    special.merges = special.merges or ["[PAD] [PAD]"]
    special.add_special_token["bos"] = False
    special.add_to_gguf(writer, quiet=True)


def _tensors(source: Source) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The safetensors library reads bfloat16 only through torch."""
    for file in source.weight_files():
        content = np.memmap(source.folder / file, mode="r")
        start = 8 + int(content[:8].view("<u8")[0])
        header = json.loads(content[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _STORED:
                raise Unconvertible(f"weights of type {entry['dtype']} are not converted")
            first, last = entry["data_offsets"]
            values = content[start + first : start + last].view(_STORED[entry["dtype"]])
            if entry["dtype"] == "BF16":
                values = (values.astype("<u4") << 16).view("<f4")
            yield name, np.asarray(values, dtype=np.float32).reshape(entry["shape"])
