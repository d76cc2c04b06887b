"""The one interface that every form of the kernels implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specrelease_runtime.kernels.acceptance import Branch, Commit, accept_on_host
from specrelease_runtime.kernels.memory import allocate
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.operands import Matrix, Norm, Pages, Rows, Weights
from specrelease_runtime.kernels.shaping import Filter, Trial, draft_or_residual, nucleus_floor

Forward = Callable[[Rows], Tensor]


class Kernels(ABC):
    """A form of the kernels, on one device."""

    name: str
    """`c`, `triton`, `cublas` or `reference`."""
    device: torch.device
    hardware_class: str
    """Such as `cpu-avx512` or `cuda-nvidia-h100-80gb-hbm3`; fit for a Kubernetes label value."""
    row_invariant: bool
    """Whether a row's result is bit-equal whatever rows are beside it and however it is paged."""
    attention_splits: int = 0
    """How many partial results of attention a row holds at once, for counting scratch memory."""
    graph_buckets: tuple[int, ...] = ()
    """The counts of rows for which `bind` captures a CUDA graph."""
    takes_unread: bool = False
    """Whether a batch and its branches may hold stand-ins for drafts that are on the device."""

    # What the engine calls.

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], vocab_limit: int | None = None
    ) -> Tensor:
        """Pick a token for each row of [rows, vocab] fp32 logits, by Gumbel-max.

        A row gives argmax(logit / temperature + noise) over the IDs below `vocab_limit`. Apply
        penalties and top-k/top-p first, masking with minus infinity. A NaN logit is never picked,
        and a row with nothing to pick gives `NO_TOKEN`. The result is [rows] int64 and stays on the
        device, so nothing waits for it.
        """
        if len(draws) != len(logits):
            raise ValueError(f"{len(logits)} rows of logits need as many draws, not {len(draws)}")
        logits = self._limit(logits, vocab_limit)
        if not draws:
            return torch.empty(0, dtype=torch.int64, device=self.device)
        return self._sample(logits, draws)

    def log_softmax(self, logits: Tensor, vocab_limit: int | None = None) -> Tensor:
        """Return [rows, vocab_limit] fp32 log-probabilities over the IDs below `vocab_limit`."""
        logits = self._limit(logits, vocab_limit)
        return self._log_softmax(logits) if len(logits) else logits

    def probabilities(self, logits: Tensor, temperature: float | Tensor) -> Tensor:
        """The softmax of one row at a temperature, or of many rows at [rows, 1] temperatures."""
        tempered = (logits - logits.amax(-1, keepdim=True)) / temperature
        return self.log_softmax(tempered.view(-1, logits.shape[-1])).exp().view_as(logits)

    def filter(self, logits: Tensor, filters: Sequence[Filter]) -> None:
        """Mask with minus infinity, in place, the tokens that each filter leaves out of its row."""
        for it in filters:
            row = logits[it.row]
            if 0 < it.top_k < len(row):
                row.masked_fill_(row < row.topk(it.top_k).values[-1], -math.inf)
            if it.top_p < 1:
                shares = self.probabilities(row, it.temperature)
                row.masked_fill_(shares < nucleus_floor(shares, it.top_p), -math.inf)
            if it.min_p > 0:
                row.masked_fill_(row < row.max() - it.reach, -math.inf)

    def resample(self, logits: Tensor, trials: Sequence[Trial], drafts: Tensor) -> None:
        """The rejection verifier, for one draft in each trial.

        It leaves in the trial's row, to be sampled at a temperature of 1, the draft alone if that
        is accepted, and else the residual distribution.
        """
        for trial, draft in zip(trials, drafts.tolist(), strict=True):
            target = self.probabilities(logits[trial.row], trial.temperature)
            logits[trial.row] = draft_or_residual(target, trial, draft)

    def upload(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
        """Put numbers on the device, without waiting for the work that is queued there."""
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def accept(self, samples: Tensor, branches: Sequence[Branch]) -> list[Commit]:
        """Accept and synchronise a ragged batch, with one device-to-host read.

        `samples` is what `sample` gave: for each branch in turn, the target's token at each draft's
        position and then at the one after. A draft is accepted while it equals the target's token,
        and the result is cut after a stop token or at the budget.
        """
        return accept_on_host(samples.tolist(), branches)

    @abstractmethod
    def noise_bits(self, draw: Draw, count: int) -> Tensor:
        """The [count] int64 bits that `sample` uses for the first tokens: `draw.bits(token)`."""

    @abstractmethod
    def _sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor: ...

    @abstractmethod
    def _log_softmax(self, logits: Tensor) -> Tensor: ...

    def _limit(self, logits: Tensor, vocab_limit: int | None) -> Tensor:
        if logits.dim() != 2 or logits.dtype != torch.float32 or logits.device != self.device:
            raise ValueError(
                f"logits must be [rows, vocab] float32 on {self.device}, "
                f"not {list(logits.shape)} {logits.dtype} on {logits.device}"
            )
        if vocab_limit is not None and vocab_limit < 1:
            raise ValueError(f"vocab_limit must be at least 1, not {vocab_limit}")
        return (logits if logits.stride(1) == 1 else logits.contiguous())[:, :vocab_limit]

    # What the model calls.

    def activation_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """The type of keys, values and the inputs of a matrix. The residual is always fp32."""
        if self.device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if weight_dtype == torch.int8 else weight_dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Copy an [outputs, inputs] weight to the device, keeping its type."""
        data = allocate(weight.shape, weight.dtype, self.device).copy_(weight)
        return Matrix(data, weight.shape[0], weight.shape[1], bias)

    def quantize(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Pack a weight as int8, with a scale for each output. Activations are not rounded."""
        scales = weight.abs().amax(1).float().div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
        rounded = (weight / scales[:, None]).round_().to(torch.int8)
        return replace(self.pack(rounded, bias), scales=scales.to(self.device))

    def allocate_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Pages:
        """Allocate [..., pages, kv_heads, page_size, head_dim] keys and values."""
        keys, values = allocate((2, *shape), dtype, self.device, lazy=True)
        return Pages(keys, values)

    def bind(self, weights: Weights, pages: Pages) -> Forward:
        """Return the forward pass from host rows to logits. A form may prepare a faster one."""
        return partial(self.forward, weights, pages)

    def forward(self, weights: Weights, pages: Pages, rows: Rows) -> Tensor:
        """The decoder, one kernel at a time."""
        dtype = pages.keys.dtype
        hidden = self.embed(weights.embedding, rows.tokens)  # [rows, hidden] fp32
        for index, layer in enumerate(weights.layers):
            kv = pages.layer(index)
            qkv = self.linear(self.norm(hidden, layer.attention_norm, dtype), layer.qkv)
            queries = self.rotate_and_store(
                qkv, weights.rope, rows, kv, layer.query_norm, layer.key_norm
            )
            self.linear(self.attend(queries, rows, kv, layer.window), layer.output, add_to=hidden)
            gated = self.swiglu(self.norm(hidden, layer.mlp_norm, dtype), layer.gate, layer.up)
            self.linear(gated, layer.down, add_to=hidden)
        wanted = hidden.index_select(0, rows.wanted)
        return self.linear(self.norm(wanted, weights.norm, dtype), weights.head)

    @abstractmethod
    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        """Look up [rows, inputs] fp32 embeddings."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        """RMS-normalise each fp32 row of `x`, and give it as `dtype`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        """Return `x @ matrix.T + bias` in fp32, or add it to `add_to` in place."""

    @abstractmethod
    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        """Return `silu(linear(x, gate)) * linear(x, up)` in the type of `x`."""

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        rows: Rows,
        pages: Pages,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        """Apply the head norms and rope, store keys and values, and return the queries.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim] fp32, and the queries are
        [rows, heads, head_dim] in the type of the pages.
        """

    @abstractmethod
    def attend(self, queries: Tensor, rows: Rows, pages: Pages, window: int = 0) -> Tensor:
        """Causal attention of each row over its sequence's pages: [rows, heads * head_dim]."""
