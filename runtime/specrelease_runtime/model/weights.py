"""From a checkpoint's named tensors to the kernels' operands."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from specrelease_pod.model_config import ModelConfig
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.operands import Layer, Matrix, Norm, Weights
from specrelease_runtime.model.rope import rope_table
from specrelease_runtime.model.slabs import Slabs

Read = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name and shape."""


@dataclass(frozen=True)
class Packer:
    """Packs each tensor as it is read, so that no more than one is ever held twice.

    With a `dtype` of int8, the matrices are quantized.
    """

    config: ModelConfig
    read: Read
    kernels: Kernels
    dtype: torch.dtype
    slabs: Slabs = field(default_factory=Slabs)

    def norm(self, name: str, size: int) -> Norm:
        scale = self.slabs.keep(self._vector(f"{name}.weight", size))
        return Norm(scale, self.config.norm_epsilon)

    def matrix(self, outputs: dict[str, int], inputs: int, bias: bool = False) -> Matrix:
        parts = [self.read(f"{name}.weight", (size, inputs)) for name, size in outputs.items()]
        biases = [self._vector(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        offsets = torch.cat(biases) if bias else None
        if self.dtype == torch.int8:
            packed = self.kernels.quantize(weight, offsets)
        else:
            packed = self.kernels.pack(weight.to(self.dtype), offsets)
        tensors = {name: it for name, it in vars(packed).items() if isinstance(it, Tensor)}
        kept: dict[str, Any] = {name: self.slabs.keep(it) for name, it in tensors.items()}
        return replace(packed, **kept)

    def layer(self, at: str, window: int, inputs: int) -> Layer:
        """`inputs` is the width that its attention reads."""
        config, norm, matrix = self.config, self.norm, self.matrix
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        qkv = {
            f"{attention}.q_proj": queries,
            f"{attention}.k_proj": keys,
            f"{attention}.v_proj": keys,
        }
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm", hidden),
            qkv=matrix(qkv, inputs, config.qkv_bias),
            query_norm=norm(f"{attention}.q_norm", config.head_dim) if config.head_norms else None,
            key_norm=norm(f"{attention}.k_norm", config.head_dim) if config.head_norms else None,
            window=window,
            output=matrix({f"{attention}.o_proj": hidden}, queries, config.output_bias),
            mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
            gate=matrix({f"{mlp}.gate_proj": inner}, hidden, config.mlp_bias),
            up=matrix({f"{mlp}.up_proj": inner}, hidden, config.mlp_bias),
            down=matrix({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias),
        )

    def _vector(self, name: str, size: int) -> Tensor:
        return self.read(name, (size,)).to(self.kernels.device, torch.float32, copy=True)


def build_weights(config: ModelConfig, read: Read, kernels: Kernels, dtype: torch.dtype) -> Weights:
    pack, hidden, words = (
        Packer(config, read, kernels, dtype),
        config.hidden_size,
        config.vocab_size,
    )
    embedding = pack.matrix({"model.embed_tokens": words}, hidden)
    head = embedding if config.tied_embeddings else pack.matrix({"lm_head": words}, hidden)
    layers = enumerate(config.windows)
    return Weights(
        embedding=embedding,
        layers=tuple(pack.layer(f"model.layers.{at}", window, hidden) for at, window in layers),
        norm=pack.norm("model.norm", hidden),
        head=head,
        rope=rope_table(config.rope, config.head_dim, config.max_positions).to(kernels.device),
    )
