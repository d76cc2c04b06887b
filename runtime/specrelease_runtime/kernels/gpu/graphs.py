"""The forward pass as CUDA graphs, one for each bucket of rows.

Launching a decode step's kernels from Python takes longer than running them. A batch is padded to
its bucket with rows that touch no page, which changes no result where the kernels are
row-invariant.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specrelease_runtime.kernels.gpu.linear import WARM_UP_ROWS
from specrelease_runtime.kernels.interface import Forward
from specrelease_runtime.kernels.operands import Rows

BUCKETS = (1, 8, 16, 32, 64, 128, 192, 256)
"""For a bundle that declares none."""
_PADDING = -1


def flatten_rows(rows: Rows, size: int) -> Tensor:
    """Lay host rows out for one copy to the device, padded to `size` rows."""
    flat = np.zeros(4 * size + rows.tables.numel(), np.int32)
    flat[size : 3 * size] = _PADDING
    table_starts = rows.sequences.numpy() * rows.tables.shape[1]
    parts = (rows.tokens.numpy(), rows.positions.numpy(), table_starts, rows.wanted.numpy())
    for index, part in enumerate((*parts, rows.tables.numpy().ravel())):
        flat[index * size : index * size + len(part)] = part
    return torch.from_numpy(flat)


def unflatten_rows(flat: Tensor, size: int, wanted: int) -> Rows:
    """View what `flatten_rows` gave. Tables have a stride of 1, so a graph fits any width."""
    tokens, positions, table_starts, indices = flat[: 4 * size].view(4, size)
    return Rows(tokens, positions, table_starts, flat[4 * size :, None], indices[:wanted])


def launch_eagerly(forward: Forward, device: torch.device, rows: Rows) -> Tensor:
    size = len(rows.tokens)
    # From pageable memory, a non-blocking copy has read its source by the time it returns.
    flat = flatten_rows(rows, size).to(device, non_blocking=True)
    _resolve(flat, rows)
    return forward(unflatten_rows(flat, size, len(rows.wanted)))


def _resolve(flat: Tensor, rows: Rows) -> None:
    if rows.unread:
        tokens = flat[: len(rows.tokens)]
        tokens.copy_(rows.unread.resolve(tokens))


class GraphedForward:
    """Captures every bucket at once, so that no request waits for a capture or a compilation."""

    def __init__(
        self, forward: Forward, device: torch.device, table_width: int, buckets: Sequence[int]
    ) -> None:
        self._forward, self._buckets = forward, buckets
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        capacity = max(max(buckets) * (4 + table_width), 5 * max(WARM_UP_ROWS))
        self._input = torch.empty(capacity, dtype=torch.int32, device=device)
        for size in WARM_UP_ROWS:
            forward(self._padding(size))
        pool = torch.cuda.graph_pool_handle()
        for size in sorted(buckets, reverse=True):
            rows, graph = self._padding(size), torch.cuda.CUDAGraph()
            forward(rows)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[size] = (graph, forward(rows))

    def __call__(self, rows: Rows) -> Tensor:
        size = min((size for size in self._buckets if size >= len(rows.tokens)), default=None)
        if size is None:
            return launch_eagerly(self._forward, self._input.device, rows)
        graph, logits = self._graphs[size]
        flat = flatten_rows(rows, size)
        self._input[: len(flat)].copy_(flat, non_blocking=True)
        _resolve(self._input, rows)
        graph.replay()
        return logits[: len(rows.wanted)].clone()

    def _padding(self, size: int) -> Rows:
        self._input.zero_()[size : 3 * size] = _PADDING
        return unflatten_rows(self._input, size, size)
