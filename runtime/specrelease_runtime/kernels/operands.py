"""The values that kernels work on."""

from dataclasses import dataclass

from torch import Tensor

from specrelease_runtime.kernels.unread import Unread


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [outputs, inputs] weight, in the layout of the form that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # [outputs] fp32
    scales: Tensor | None = None  # [outputs] fp32
    """With int8 data, what each output's sum is multiplied by, before the bias is added."""


@dataclass(frozen=True, eq=False)
class Norm:
    """The scale of an RMS norm."""

    scale: Tensor  # [width] fp32
    epsilon: float


@dataclass(frozen=True, eq=False)
class Layer:
    """One decoder layer."""

    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    window: int
    """How many positions a row attends to, itself included; 0 means all."""
    output: Matrix
    mlp_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Weights:
    """A whole decoder. With tied embeddings, `embedding` and `head` are one object."""

    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Norm
    head: Matrix
    rope: Tensor  # [positions, head_dim] fp32: the cosines, then the sines


@dataclass(frozen=True, eq=False)
class Pages:
    """Paged keys and values, for one layer or, with one more leading dimension, for all."""

    keys: Tensor  # [pages, kv_heads, page_size, head_dim]
    values: Tensor  # [pages, kv_heads, page_size, head_dim]

    def layer(self, index: int) -> "Pages":
        return Pages(self.keys[index], self.values[index])


@dataclass(frozen=True, eq=False)
class Rows:
    """A ragged batch as int32 tensors. A sequence's rows are adjacent and in order."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    sequences: Tensor  # [rows] which line of `tables` each row uses
    tables: Tensor  # [sequences, width] page numbers
    wanted: Tensor  # [wanted] the rows that get logits
    unread: Unread | None = None
    """What negative tokens stand for."""
