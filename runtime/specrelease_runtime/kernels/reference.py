"""The kernels in plain torch: the definition that the others are tested against, and the fallback.

Torch picks its order of summation by shape, so this form is not row-invariant.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from specrelease_runtime.kernels import noise
from specrelease_runtime.kernels.interface import Forward, Kernels
from specrelease_runtime.kernels.noise import NO_TOKEN, Draw
from specrelease_runtime.kernels.operands import Matrix, Norm, Pages, Rows, Weights

# How many weights are widened to fp32 at a time, so that the copy stays in cache.
_WIDENED = 2**19


class ReferenceKernels(Kernels):
    name = "reference"
    row_invariant = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.hardware_class = f"{device.type}-torch"

    def bind(self, weights: Weights, pages: Pages) -> Forward:
        def forward(rows: Rows) -> Tensor:
            tensors = (rows.tokens, rows.positions, rows.sequences, rows.tables, rows.wanted)
            tokens, positions, sequences, tables, wanted = (it.to(self.device) for it in tensors)
            return self.forward(weights, pages, Rows(tokens, positions, sequences, tables, wanted))

        return forward

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        rows = matrix.data[tokens].float()
        return rows if matrix.scales is None else rows * matrix.scales[tokens, None]

    def norm(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)
        return (x * inverse * norm.scale).to(dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        widened_in_parts = x.is_cpu and matrix.data.dtype != torch.float32
        step = max(1, _WIDENED // matrix.inputs) if widened_in_parts else matrix.outputs
        x = x.float()
        y = torch.cat([functional.linear(x, part.float()) for part in matrix.data.split(step)], 1)  # type: ignore[no-untyped-call]
        if matrix.scales is not None:
            y *= matrix.scales
        if matrix.bias is not None:
            y += matrix.bias
        return y if add_to is None else add_to.add_(y)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return (functional.silu(self.linear(x, gate)) * self.linear(x, up)).to(x.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        rows: Rows,
        pages: Pages,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, kv_heads, page_size, head_dim = pages.keys.shape
        cos, sin = rope[rows.positions, None].chunk(2, -1)

        def rotate(x: Tensor, norm: Norm | None) -> Tensor:
            low, high = (x if norm is None else self.norm(x, norm, x.dtype)).chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        queries, keys, values = qkv.view(len(qkv), -1, head_dim).tensor_split(
            [-2 * kv_heads, -kv_heads], 1
        )
        page = rows.tables[rows.sequences, rows.positions // page_size]
        slot = rows.positions % page_size
        pages.keys[page, :, slot] = rotate(keys, key_norm).to(pages.keys.dtype)
        pages.values[page, :, slot] = values.to(pages.values.dtype)
        return rotate(queries, query_norm).to(pages.keys.dtype)

    def attend(self, queries: Tensor, rows: Rows, pages: Pages, window: int = 0) -> Tensor:
        page_size = pages.keys.shape[2]
        attended = torch.empty_like(queries)
        for sequence, table in enumerate(rows.tables):
            mine = rows.sequences == sequence
            positions = rows.positions[mine, None]
            seen = torch.arange(int(positions.max()) + 1, device=self.device)
            visible = (seen <= positions) & (seen > positions - (window or len(seen)))
            page, slot = table[seen // page_size], seen % page_size
            q, k, v = (
                x.float().transpose(0, 1)  # [heads, rows or positions, head_dim]
                for x in (queries[mine], pages.keys[page, :, slot], pages.values[page, :, slot])
            )
            result = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            attended[mine] = result.transpose(0, 1).to(queries.dtype)
        return attended.flatten(1)

    def noise_bits(self, draw: Draw, count: int) -> Tensor:
        z = torch.arange(1, count + 1, device=self.device) * _signed(noise.INCREMENT) + draw.key
        z = (z ^ _shift(z, 30)) * _signed(noise.FIRST_MULTIPLIER)
        z = (z ^ _shift(z, 27)) * _signed(noise.SECOND_MULTIPLIER)
        return _shift(z ^ _shift(z, 31), 12)

    def _sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        scores = logits.double()
        for row, draw in zip(scores, draws, strict=True):
            if draw.temperature:
                uniform = (self.noise_bits(draw, len(row)).double() + 0.5) / 2**52
                # The same argmax as logit / temperature + noise, with no division by a tiny number.
                row -= draw.temperature * uniform.log().neg().log()
        best, tokens = scores.masked_fill_(scores.isnan(), -math.inf).max(1)
        return tokens.masked_fill(best == -math.inf, NO_TOKEN)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _shift(z: Tensor, bits: int) -> Tensor:
    """A logical right shift, which torch lacks for 64 bits."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)
