"""The decoder one kernel at a time, for a proposer that reads the states between its layers.

The results are those of a form's own forward pass, which is one call or one CUDA graph, and faster.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specrelease_runtime.kernels.interface import Forward, Kernels
from specrelease_runtime.kernels.operands import Layer, Pages, Rows, Weights
from specrelease_runtime.model.batch import Batch


class Tap(NamedTuple):
    layers: Sequence[int]
    """The states after so many layers, in order."""
    keep: Callable[[Batch, Tensor], None]
    """Gets them side by side: [rows, layers * hidden] fp32."""


def launch(kernels: Kernels, forward: Forward, rows: Rows) -> Tensor:
    """Call `forward` with host rows laid out as the form's kernels take them."""
    if kernels.takes_unread:
        from specrelease_runtime.kernels.gpu.graphs import launch_eagerly

        return launch_eagerly(forward, kernels.device, rows)
    tensors = (rows.tokens, rows.positions, rows.sequences, rows.tables, rows.wanted)
    tokens, positions, sequences, tables, wanted = (it.to(kernels.device) for it in tensors)
    return forward(Rows(tokens, positions, sequences, tables, wanted))


def run_layer(
    kernels: Kernels,
    layer: Layer,
    rope: Tensor,
    normed: Tensor,
    hidden: Tensor,
    rows: Rows,
    pages: Pages,
    spill: Pages | None = None,
) -> None:
    """Adds to `hidden`. With a page to `spill` into, `pages` has these rows and is only read."""
    placed = replace(rows, tables=torch.zeros_like(rows.tables)) if spill else rows
    qkv = kernels.linear(normed, layer.qkv)
    queries = kernels.rotate_and_store(
        qkv, rope, placed, spill or pages, layer.query_norm, layer.key_norm
    )
    kernels.linear(kernels.attend(queries, rows, pages, layer.window), layer.output, add_to=hidden)
    normed = kernels.norm(hidden, layer.mlp_norm, normed.dtype)
    kernels.linear(kernels.swiglu(normed, layer.gate, layer.up), layer.down, add_to=hidden)


def run_layers(
    kernels: Kernels,
    weights: Weights,
    pages: Pages,
    rows: Rows,
    taps: Sequence[int],
    spill: Pages | None = None,
) -> tuple[Tensor, Tensor]:
    """The last state and the tapped ones. With `spill`, it goes no further than the last tap."""
    hidden = kernels.embed(weights.embedding, rows.tokens)
    states = [hidden.clone() for tap in taps if tap == 0]
    for index, layer in enumerate(weights.layers[: taps[-1] if spill else None]):
        normed = kernels.norm(hidden, layer.attention_norm, pages.keys.dtype)
        run_layer(kernels, layer, weights.rope, normed, hidden, rows, pages.layer(index), spill)
        states += [hidden.clone() for tap in taps if tap == index + 1]
    return hidden, torch.cat(states, 1)
