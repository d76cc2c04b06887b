"""From a checkpoint's named tensors to the kernels' operands."""

from collections.abc import Callable

import torch
from torch import Tensor

from specrelease_pod.model_config import ModelConfig
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.operands import Layer, Matrix, Norm, Weights
from specrelease_runtime.model.rope import rope_table

Read = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name and shape."""


def build_weights(config: ModelConfig, read: Read, kernels: Kernels, dtype: torch.dtype) -> Weights:
    """Pack each tensor as it is read, so that no more than one is ever held twice.

    With a `dtype` of int8, the matrices are quantized.
    """
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def vector(name: str, size: int) -> Tensor:
        return read(name, (size,)).to(kernels.device, torch.float32, copy=True)

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(vector(f"{name}.weight", size), config.norm_epsilon)

    def matrix(outputs: dict[str, int], inputs: int, bias: bool = False) -> Matrix:
        parts = [read(f"{name}.weight", (size, inputs)) for name, size in outputs.items()]
        biases = [vector(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        offsets = torch.cat(biases) if bias else None
        if dtype == torch.int8:
            return kernels.quantize(weight, offsets)
        return kernels.pack(weight.to(dtype), offsets)

    def layer(index: int) -> Layer:
        at = f"model.layers.{index}"
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        qkv = {
            f"{attention}.q_proj": queries,
            f"{attention}.k_proj": keys,
            f"{attention}.v_proj": keys,
        }
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm"),
            qkv=matrix(qkv, hidden, config.qkv_bias),
            query_norm=norm(f"{attention}.q_norm", config.head_dim) if config.head_norms else None,
            key_norm=norm(f"{attention}.k_norm", config.head_dim) if config.head_norms else None,
            window=config.windows[index],
            output=matrix({f"{attention}.o_proj": hidden}, queries, config.output_bias),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate=matrix({f"{mlp}.gate_proj": inner}, hidden, config.mlp_bias),
            up=matrix({f"{mlp}.up_proj": inner}, hidden, config.mlp_bias),
            down=matrix({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias),
        )

    embedding = matrix({"model.embed_tokens": config.vocab_size}, hidden)
    head = embedding if config.tied_embeddings else matrix({"lm_head": config.vocab_size}, hidden)
    return Weights(
        embedding=embedding,
        layers=tuple(layer(index) for index in range(config.layers)),
        norm=norm("model.norm"),
        head=head,
        rope=rope_table(config.rope, config.head_dim, config.max_positions).to(kernels.device),
    )
