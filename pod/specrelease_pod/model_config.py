"""A checkpoint's `config.json`, checked and put in one spelling. Nothing here imports torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class ModelConfigError(ValueError):
    """The checkpoint's configuration cannot be served. The message names the field."""


class UnsupportedModelError(ModelConfigError):
    """The configuration is sound, but uses something that this runtime does not implement."""


class Architecture(StrEnum):
    LLAMA = "LlamaForCausalLM"
    MISTRAL = "MistralForCausalLM"
    QWEN2 = "Qwen2ForCausalLM"
    QWEN3 = "Qwen3ForCausalLM"


class RopeType(StrEnum):
    DEFAULT = "default"
    LINEAR = "linear"
    LLAMA3 = "llama3"
    YARN = "yarn"


@dataclass(frozen=True)
class Rope:
    type: RopeType
    theta: float
    factor: float = 1.0
    original_positions: int = 0
    slow_turns: float = 0.0
    """Frequencies that turn fewer times than this over the original context are fully scaled."""
    fast_turns: float = 0.0
    """Those that turn more often than this are left alone."""
    amplitude: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    vocab_size: int
    """Rows of the embedding, which may be padded beyond the tokenizer's IDs."""
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    windows: tuple[int, ...]
    """Each layer's sliding window, or 0 for full attention."""
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    eos_tokens: tuple[int, ...]
    dtype: str | None
    """The type that the checkpoint says it is stored in."""


_MAX_HEAD_DIM = 256
_MAX_LAYERS = 1024
_MODEL_TYPES = {architecture.name.lower(): architecture for architecture in Architecture}
# Where a field is absent, each architecture has a default of its own.
_DEFAULTS: dict[Architecture, dict[str, int]] = {
    Architecture.LLAMA: {"max_position_embeddings": 2048},
    Architecture.MISTRAL: {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    Architecture.QWEN2: {"max_position_embeddings": 32768, "sliding_window": 4096},
    Architecture.QWEN3: {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}


def parse_config(document: Mapping[str, Any]) -> ModelConfig:
    """Check a parsed `config.json`. Raises `UnsupportedModelError`, or else `ConfigError`."""
    if not isinstance(document, Mapping):
        raise ModelConfigError("config.json must hold a JSON object")
    architecture = _architecture(document)
    _refuse_unsupported(document)
    fields = {**_DEFAULTS[architecture], **document}
    hidden_size = count_in(fields, "hidden_size")
    layers = count_in(fields, "num_hidden_layers")
    heads = count_in(fields, "num_attention_heads")
    kv_heads = count_in(fields, "num_key_value_heads", heads)
    head_dim = count_in(fields, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ModelConfigError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise UnsupportedModelError(
            f"head_dim {head_dim} is not supported: it must be even and at most {_MAX_HEAD_DIM}"
        )
    if layers > _MAX_LAYERS:
        raise UnsupportedModelError(f"num_hidden_layers must be at most {_MAX_LAYERS}")
    rope = _rope(fields)
    max_positions = count_in(fields, "max_position_embeddings")
    if rope.type is RopeType.YARN:
        max_positions = max(max_positions, int(rope.original_positions * rope.factor))
    attention_bias = architecture in (Architecture.LLAMA, Architecture.QWEN3) and bool(
        fields.get("attention_bias")
    )
    return ModelConfig(
        architecture=architecture,
        vocab_size=count_in(fields, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count_in(fields, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        norm_epsilon=number_in(fields, "rms_norm_eps", 1e-6),
        rope=rope,
        windows=_windows(architecture, fields, layers),
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        qkv_bias=attention_bias or architecture is Architecture.QWEN2,
        output_bias=attention_bias,
        mlp_bias=architecture is Architecture.LLAMA and bool(fields.get("mlp_bias")),
        head_norms=architecture is Architecture.QWEN3,
        eos_tokens=_eos_tokens(fields.get("eos_token_id")),
        dtype=fields.get("dtype") or fields.get("torch_dtype"),
    )


def _architecture(fields: Mapping[str, Any]) -> Architecture:
    names = fields.get("architectures")
    model_type = str(fields.get("model_type"))
    name = names[0] if isinstance(names, list) and names else _MODEL_TYPES.get(model_type)
    if name not in list(Architecture):
        raise UnsupportedModelError(
            f"architecture {name or model_type} is not supported; "
            f"use one of {', '.join(Architecture)}"
        )
    return Architecture(str(name))


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsupportedModelError(f"activation {activation} is not supported; only silu is")
    if quantization := fields.get("quantization_config") or fields.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
        raise UnsupportedModelError(
            f"quantization {method or 'of this checkpoint'} is not supported; "
            "use bfloat16, float16 or float32 weights"
        )


def _rope(fields: Mapping[str, Any]) -> Rope:
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ModelConfigError("rope_scaling and rope_parameters must be JSON objects")
    if any(isinstance(value, Mapping) for value in given.values()):
        raise UnsupportedModelError("rope_parameters that differ by layer are not supported")
    name = given.get("rope_type", given.get("type", "default"))
    if name not in list(RopeType):
        raise UnsupportedModelError(
            f"rope type {name} is not supported; use one of {', '.join(RopeType)}"
        )
    rope = {**fields, **given}
    if number_in(rope, "partial_rotary_factor", 1.0) != 1:
        raise UnsupportedModelError("a partial_rotary_factor other than 1 is not supported")
    theta = number_in(rope, "rope_theta", 10000.0)
    positions = count_in(fields, "max_position_embeddings")
    original = count_in({**given, **fields}, "original_max_position_embeddings", positions)
    match RopeType(name):
        case RopeType.DEFAULT:
            return Rope(RopeType.DEFAULT, theta)
        case RopeType.LINEAR:
            return Rope(RopeType.LINEAR, theta, number_in(rope, "factor"))
        case RopeType.LLAMA3:
            slow, fast = number_in(rope, "low_freq_factor"), number_in(rope, "high_freq_factor")
            return Rope(RopeType.LLAMA3, theta, number_in(rope, "factor"), original, slow, fast)
        case RopeType.YARN:
            factor = number_in(rope, "factor", positions / original)
            return Rope(
                RopeType.YARN,
                theta,
                factor,
                original,
                slow_turns=number_in(rope, "beta_slow", 1.0),
                fast_turns=number_in(rope, "beta_fast", 32.0),
                amplitude=_yarn_amplitude(rope, factor),
                truncate=bool(rope.get("truncate", True)),
            )


def _yarn_amplitude(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    amplitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = (1 + growth * number_in(rope, "mscale")) / (
            1 + growth * number_in(rope, "mscale_all_dim")
        )
    return number_in(rope, "attention_factor", amplitude)


def _windows(architecture: Architecture, fields: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    if architecture is Architecture.LLAMA or not fields.get("sliding_window"):
        return (0,) * layers
    window = count_in(fields, "sliding_window")
    if architecture is Architecture.MISTRAL:
        return (window,) * layers
    if not fields.get("use_sliding_window"):
        return (0,) * layers
    if (kinds := fields.get("layer_types")) is None:
        first = count_in(fields, "max_window_layers", 28, least=0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ModelConfigError(f"layer_types must list all {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise UnsupportedModelError(f"layer type {kind} is not supported")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _eos_tokens(value: object) -> tuple[int, ...]:
    tokens: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise ModelConfigError(f"eos_token_id must be an integer or a list of them, not {value!r}")
    return tuple(tokens)


def count_in(
    fields: Mapping[str, Any], name: str, default: int | None = None, least: int = 1
) -> int:
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not int or not least <= value < 2**31:
        raise ModelConfigError(
            f"{name} must be an integer from {least} to 2**31 - 1, not {value!r}"
        )
    return value


def number_in(fields: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if fields.get(name) is None else fields[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelConfigError(f"{name} must be a positive number, not {value!r}")
    return float(value)
