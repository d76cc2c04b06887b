"""A loaded model and its forward pass.

To unload one, drop every reference to it and to its KV stores, and call
`kernels.memory.release_memory`; `kernels.memory.resident_bytes` shows the result.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specrelease_pod.model_config import ModelConfig
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.memory import free_bytes
from specrelease_runtime.kernels.operands import Rows, Weights
from specrelease_runtime.kernels.select import select_kernels
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.checkpoint import DTYPES, Checkpoint
from specrelease_runtime.model.device import wanted_device
from specrelease_runtime.model.kv import KVStore
from specrelease_runtime.model.stepwise import Tap, launch, run_layers
from specrelease_runtime.model.weights import build_weights

PAGE_SIZE = 16
"""Any page size gives the same results. Multiples of this one are the fastest."""


@dataclass(frozen=True, eq=False)
class Model:
    """Call a model from one thread at a time."""

    config: ModelConfig
    kernels: Kernels
    """For `sample`, `log_softmax`, `accept`, `device`, `hardware_class` and `row_invariant`."""
    weights: Weights = field(repr=False)

    @property
    def dtype(self) -> str:
        """The type that the weights are held in, such as `bfloat16`."""
        return str(self.weights.head.data.dtype).removeprefix("torch.")

    def bytes_per_page(self, page_size: int = PAGE_SIZE) -> int:
        config = self.config
        numbers = 2 * config.layers * config.kv_heads * page_size * config.head_dim
        return numbers * self._kv_dtype.itemsize

    def workspace_bytes(self, rows: int, wanted: int) -> int:
        """An estimate, from above, of a forward's scratch memory and logits."""
        config = self.config
        heads = (3 + self.kernels.attention_splits) * config.heads + 2 * config.kv_heads
        attention = heads * config.head_dim
        per_row = 3 * config.hidden_size + attention + 3 * config.intermediate_size
        return 4 * (rows * per_row + 2 * wanted * config.vocab_size)

    @property
    def graph_bytes(self) -> int:
        """What CUDA graphs keep: the scratch memory that they share, and each one's logits."""
        buckets = self.kernels.graph_buckets
        logits = 4 * sum(buckets) * self.config.vocab_size
        return self.workspace_bytes(max(buckets, default=0), 0) + logits

    def pages_that_fit(
        self, page_size: int = PAGE_SIZE, *, share: float = 0.9, reserve_bytes: int = 0
    ) -> int:
        """How many pages fit in `share` of the memory that is free now, less `reserve_bytes`.

        On a CPU that is the machine's or the container's memory, and a page costs nothing until
        it is first written; so reuse freed pages before fresh ones.
        """
        budget = int(free_bytes(self.kernels.device) * share) - reserve_bytes
        return max(0, budget // self.bytes_per_page(page_size))

    def allocate_kv(self, page_count: int, page_size: int = PAGE_SIZE) -> KVStore:
        if page_count < 1 or page_size < 1:
            raise ValueError(f"a KV store cannot have {page_count} pages of {page_size} positions")
        config = self.config
        shape = (config.layers, page_count, config.kv_heads, page_size, config.head_dim)
        pages = self.kernels.allocate_pages(shape, self._kv_dtype)
        return KVStore(pages, self.weights, self.kernels.bind(self.weights, pages))

    def forward(self, batch: Batch, kv: KVStore, tap: Tap | None = None) -> Tensor:
        """Write the batch's KV rows and return [wanted rows, vocab_size] fp32 logits.

        Rows are in the order of the extents. The tensor is on the device and is the caller's to
        change. A batch that does not fit raises `ValueError` before anything is written.
        """
        if kv.weights is not self.weights:
            raise ValueError("this KV store belongs to another model")
        rows = self.rows(batch, kv.page_count, kv.page_size)
        if tap is None:
            return kv.forward(rows)
        kernels, weights = self.kernels, self.weights

        def tapped(rows: Rows) -> Tensor:
            hidden, states = run_layers(kernels, weights, kv.pages, rows, tap.layers)
            tap.keep(batch, states)
            normed = kernels.norm(hidden.index_select(0, rows.wanted), weights.norm, self._kv_dtype)
            return kernels.linear(normed, weights.head)

        return launch(kernels, tapped, rows)

    def read_again(self, batch: Batch, kv: KVStore, taps: Sequence[int]) -> Tensor:
        """What a tap would have got for rows that `kv` already has. Nothing is written there."""
        kernels, keys = self.kernels, kv.pages.keys
        spill = kernels.allocate_pages((1, *keys.shape[2:]), keys.dtype)
        return launch(
            kernels,
            lambda rows: run_layers(kernels, self.weights, kv.pages, rows, taps, spill)[1],
            self.rows(batch, kv.page_count, kv.page_size),
        )

    @property
    def _kv_dtype(self) -> torch.dtype:
        return self.kernels.activation_dtype(self.weights.head.data.dtype)

    def rows(self, batch: Batch, page_count: int, page_size: int) -> Rows:
        tokens, positions, sequences, tables, wanted = (array("i") for _ in range(5))
        width = -(-max(extent.end for extent in batch.extents) // page_size)
        lowest_token = -len(batch.unread) if batch.unread and self.kernels.takes_unread else 0
        for index, extent in enumerate(batch.extents):
            table = extent.pages[: -(-extent.end // page_size)]
            self._check(extent, page_size, lowest_token)
            tokens.extend(extent.tokens)
            positions.extend(range(extent.start, extent.end))
            sequences.extend([index] * len(extent.tokens))
            tables.frombytes(struct.pack(f"{len(table)}i", *table))
            tables.frombytes(bytes(tables.itemsize * (width - len(table))))
            wanted.extend(range(len(tokens) - extent.wanted, len(tokens)))
        # Seen as unsigned, a negative page is too large.
        if np.frombuffer(tables, np.uint32).max() >= page_count:
            raise ValueError(f"a block table names a page outside the store's {page_count}")
        return Rows(
            tokens=_tensor(tokens),
            positions=_tensor(positions),
            sequences=_tensor(sequences),
            tables=_tensor(tables).view(-1, width),
            wanted=_tensor(wanted),
            unread=batch.unread,
        )

    def _check(self, extent: Extent, page_size: int, lowest_token: int) -> None:
        config = self.config
        if extent.end > config.max_positions:
            raise ValueError(f"{extent.end} positions exceed the model's {config.max_positions}")
        if extent.end > len(extent.pages) * page_size:
            raise ValueError(f"{extent.end} positions do not fit in {len(extent.pages)} pages")
        if min(extent.tokens) < lowest_token or max(extent.tokens) >= config.vocab_size:
            raise ValueError(f"a token ID is outside the vocabulary of {config.vocab_size}")


def load_model(
    folder: Path | str,
    *,
    dtype: str | None = None,
    kernels: Kernels | None = None,
    max_positions: int | None = None,
    quantized: bool = False,
) -> Model:
    """Load a safetensors checkpoint from a local folder.

    `dtype` is `bfloat16`, `float16` or `float32`. By default weights are bfloat16 on a GPU, and on
    a CPU stay as they are stored; sums are fp32 everywhere. `kernels` defaults to
    `select_kernels()`, and `max_positions` lowers the model's context. `quantized` rounds the
    matrices to int8 instead, which suits only a draft. Raises `ModelConfigError` or
    `CheckpointError`.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if max_positions is not None and max_positions < 1:
        raise ValueError(f"max_positions must be at least 1, not {max_positions}")
    checkpoint = Checkpoint(Path(folder))
    config = checkpoint.config
    config = replace(config, max_positions=min(config.max_positions, max_positions or 2**31))
    kernels = kernels or select_kernels(device=wanted_device())
    if quantized:
        held = torch.int8
    elif dtype is not None:
        held = DTYPES[dtype]
    elif kernels.device.type == "cuda":
        held = torch.bfloat16
    else:
        shape = (config.vocab_size, config.hidden_size)
        held = checkpoint.read("model.embed_tokens.weight", shape).dtype
    return Model(config, kernels, build_weights(config, checkpoint.read, kernels, held))


def _tensor(numbers: "array[int]") -> Tensor:
    if not numbers:
        return torch.empty(0, dtype=torch.int32)
    return torch.frombuffer(numbers, dtype=torch.int32)
