"""Tiny checkpoints with random weights and a real tokenizer.

    folder = write_checkpoint(tmp_path / "target", seed=1)
    draft = write_checkpoint(tmp_path / "draft", seed=1, noise=0.1)   # often agrees with it

The tokenizer has one ID for each of the 256 bytes and three special tokens, so a character may
span tokens. The embedding is padded beyond it, as real ones are.
"""

import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specrelease_pod.model_config import Architecture, ModelConfig, parse_config

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_TOKEN = 2
TOKENIZER_SIZE = 259
VOCAB_SIZE = 272
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def tiny_config(architecture: str = "LlamaForCausalLM", **overrides: Any) -> dict[str, Any]:
    """The contents of `config.json`, in which any field can be overridden."""
    return {
        "architectures": [str(architecture)],
        "model_type": Architecture(architecture).name.lower(),
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_TOKEN,
        "dtype": "bfloat16",
        **overrides,
    }


def write_checkpoint(
    folder: Path | str,
    architecture: str = "LlamaForCausalLM",
    *,
    seed: int = 0,
    noise: float = 0.0,
    shards: int = 1,
    **overrides: Any,
) -> Path:
    """Write a checkpoint and return its folder.

    `noise` moves each weight of that seed by that share of its spread, which makes a draft model
    that agrees with the unmoved one some of the time. `overrides` go into `config.json`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    document = tiny_config(architecture, **overrides)
    _write_json(folder / "config.json", document)
    _write_json(folder / "generation_config.json", {"eos_token_id": document["eos_token_id"]})
    dtype = getattr(torch, document["dtype"])
    tensors = {
        name: _random(name, shape, seed, noise).to(dtype)
        for name, shape in _shapes(parse_config(document)).items()
    }
    _write_tensors(folder, tensors, shards)
    write_tokenizer(folder)
    return folder


def write_head(
    folder: Path | str, target: Path, layout: str = "original", words: int = 0, **overrides: Any
) -> Path:
    """An EAGLE-3 head with random weights, that drafts only `words` even tokens if given.

    `original` is as EAGLE and SpecForge publish it, `pickled` the same in torch's format, and
    `speculators` has an embedding of its own. `overrides` go into `config.json`.
    """
    folder, config = Path(folder), json.loads((target / "config.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    layer = config | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    width, size = layer["hidden_size"], words or layer["vocab_size"]
    document = layer | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": size}
    at, shapes = "midlayer", _shapes(parse_config(layer))
    if layout == "speculators":
        method = {"proposal_type": "greedy", "speculative_tokens": 3}
        verifier = {"name_or_path": str(target), "architectures": config["architectures"]}
        at, document = (
            "layers.0",
            {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "speculators_config": {"proposal_methods": [method], "verifier": verifier},
                "transformer_layer_config": layer,
                "draft_vocab_size": size,
            },
        )
    else:
        del shapes["model.embed_tokens.weight"]
    _write_json(folder / "config.json", document | overrides)
    shapes = {k.removeprefix("model.").replace("layers.0", at): v for k, v in shapes.items()}
    for name in (f"{at}.self_attn.{it}_proj.weight" for it in "qkv"):
        shapes[name] = (shapes[name][0], 2 * width)
    shapes |= {"lm_head.weight": (size, width), "fc.weight": (width, 3 * width)}
    shapes[f"{at}.hidden_norm.weight"] = (width,)
    if overrides.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * width,)
    dtype = getattr(torch, config["dtype"])
    tensors = {name: _random(name, shape, 7, 0).to(dtype) for name, shape in shapes.items()}
    if overrides.get("fc_norm"):
        tensors |= {
            f"fc_norm.{it}.weight": _random(f"{it}norm.weight", (width,), 7, 0) for it in range(3)
        }
    if words:
        tensors["d2t"] = torch.arange(words)
    if layout == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        _write_tensors(folder, tensors, 1)
    return folder


def write_tokenizer(folder: Path | str, special_tokens: Sequence[str] = SPECIAL_TOKENS) -> None:
    """Write the byte-level tokenizer. Other `special_tokens` make one that is incompatible."""
    symbols = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": special_tokens[0],
        "bos_token": special_tokens[1],
        "eos_token": special_tokens[EOS_TOKEN],
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(Path(folder) / "tokenizer_config.json", settings)


def _shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    projections = {
        "self_attn.q_proj": (queries, hidden, config.qkv_bias),
        "self_attn.k_proj": (keys, hidden, config.qkv_bias),
        "self_attn.v_proj": (keys, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, queries, config.output_bias),
        "mlp.gate_proj": (inner, hidden, config.mlp_bias),
        "mlp.up_proj": (inner, hidden, config.mlp_bias),
        "mlp.down_proj": (hidden, inner, config.mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config.head_norms:
        norms |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}
    shapes = {
        "model.embed_tokens.weight": (config.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not config.tied_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    for layer in range(config.layers):
        for name, (outputs, inputs, bias) in projections.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        for name, size in norms.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (size,)
    return shapes


def _random(name: str, shape: tuple[int, ...], seed: int, noise: float) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    values = torch.randn(shape, generator=generator)
    if noise:
        values += noise * torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return 0.2 * values + name.endswith("norm.weight")
    # Logits then have a spread of about 2, so that sampling is neither flat nor certain.
    gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
    return values * gain / math.sqrt(shape[1])


def _write_tensors(folder: Path, tensors: dict[str, torch.Tensor], shards: int) -> None:
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        mine = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(mine, folder / file, {"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2))
