"""The kernels' interface, as Triton launches."""

import math
import re
import struct
from array import array
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from specrelease_runtime.kernels.acceptance import Branch, Commit, check_sample_count
from specrelease_runtime.kernels.gpu import attention, linear, rowwise, sampling, shaping
from specrelease_runtime.kernels.gpu.graphs import BUCKETS, GraphedForward, launch_eagerly
from specrelease_runtime.kernels.interface import Forward, Kernels
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.operands import Matrix, Norm, Pages, Rows, Weights
from specrelease_runtime.kernels.shaping import Filter, Trial

_SAMPLE_BLOCK = 1024
_WIDE = {"BLOCK": 8192, "num_warps": 16}  # For one program that reads a whole vocabulary.
_NO_WINDOW = 2**30


class TritonKernels(Kernels):
    """On a CPU device, launches need Triton's interpreter (`TRITON_INTERPRET=1`)."""

    name = "triton"
    row_invariant = True
    attention_splits = attention.SPLITS
    takes_unread = True

    def __init__(
        self, device: torch.device, generation: int = 8, graph_buckets: Sequence[int] | None = None
    ) -> None:
        """`generation` is the major compute capability to tile for where there is no GPU."""
        self.device = device
        self.hardware_class = "cpu-triton-interpreter"
        if device.type == "cuda":
            self.graph_buckets = tuple(sorted(set(graph_buckets or BUCKETS)))
            generation = torch.cuda.get_device_capability(device)[0]
            words = re.findall("[a-z0-9]+", torch.cuda.get_device_name(device).lower())
            self.hardware_class = "-".join(["cuda", *words])[:63].rstrip("-")
        self._generation = generation
        overlap = generation == 9
        # A compiler may fuse a multiply and an add in one tile shape and not in another.
        self._options = {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": False}

    def bind(self, weights: Weights, pages: Pages) -> Forward:
        forward = partial(self.forward, weights, pages)
        if self.device.type != "cuda":
            return partial(launch_eagerly, forward, self.device)
        # Compile now what the first request would otherwise wait for.
        logits = torch.zeros(1, weights.head.outputs, device=self.device)
        self.log_softmax(logits)
        self.filter(logits, [Filter(0, 1.0)])
        self.resample(logits, [Trial(0, 1.0, 0.5)], self.upload([0]))
        self.accept(self.sample(logits, [Draw()]), [Branch((), 0, 1)])
        table_width = math.ceil(len(weights.rope) / pages.keys.shape[-2])
        return GraphedForward(forward, self.device, table_width, self.graph_buckets)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        out, width = self._empty(len(tokens), matrix.inputs), matrix.inputs
        rowwise.embed_kernel[(len(out),)](
            matrix.data, matrix.scales, tokens, out, width, _block(width)
        )
        return out

    def norm(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        out, width = self._empty(*x.shape, dtype=dtype), x.shape[1]
        rowwise.norm_kernel[(len(x),)](
            x, norm.scale, out, norm.epsilon, width, _block(width), num_warps=8, **self._options
        )
        return out

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), matrix.outputs) if add_to is None else add_to
        return self._multiply(x, matrix, None, out, add=add_to is not None)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        out = self._empty(len(x), gate.outputs, dtype=x.dtype)
        return self._multiply(x, gate, up, out, add=False)

    def _multiply(
        self, x: Tensor, matrix: Matrix, up: Matrix | None, out: Tensor, add: bool
    ) -> Tensor:
        (rows, inputs), outputs = x.shape, matrix.outputs
        tile = linear.choose_tile(self._generation, rows, outputs, up is not None, x.itemsize)
        linear.linear_kernel[(math.ceil(rows / tile.rows) * math.ceil(outputs / tile.outputs),)](
            *(x, matrix.data, matrix.scales, matrix.bias),
            *((up.data, up.scales, up.bias) if up else (None,) * 3),
            *(out, rows, outputs, inputs),
            ADD=add,
            RAGGED=inputs % tile.inputs != 0,
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._options,
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        rows: Rows,
        pages: Pages,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        _, kv_heads, _, head_dim = pages.keys.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries = self._empty(len(qkv), heads, head_dim, dtype=pages.keys.dtype)
        rowwise.rotate_kernel[(len(qkv), kv_heads)](
            *(qkv, rope, query_norm and query_norm.scale, key_norm and key_norm.scale),
            *(queries, pages.keys, pages.values, *_placement(rows)),
            epsilon=query_norm.epsilon if query_norm else 0.0,
            GROUP_BLOCK=_block(heads // kv_heads, least=1),
            num_warps=2,
            **_shapes(heads, pages),
            **self._options,
        )
        return queries

    def attend(self, queries: Tensor, rows: Rows, pages: Pages, window: int = 0) -> Tensor:
        count, heads, head_dim = queries.shape
        kv_heads, splits = pages.keys.shape[1], attention.SPLITS
        keys = 64 if head_dim * queries.itemsize <= 256 else 16
        ways = splits if count <= 256 else 1
        partials = self._empty(count, heads, splits, head_dim)
        statistics = self._empty(count, heads, splits, 2)
        attention.attend_kernel[(count * kv_heads * ways,)](
            *(queries, pages.keys, pages.values, partials, statistics, *_placement(rows), count),
            ways=ways,
            window=min(window or _NO_WINDOW, _NO_WINDOW),
            scale=math.log2(math.e) / math.sqrt(head_dim),
            QUERIES=_block(heads // kv_heads, least=64 if queries.itemsize == 2 else 16),
            KEYS=keys,
            SPLITS=splits,
            num_stages=2,
            **_shapes(heads, pages),
            **self._options,
        )
        out = self._empty(count, heads * head_dim, dtype=queries.dtype)
        attention.merge_kernel[(count, math.ceil(heads / 4))](
            *(partials, statistics, rows.positions, out),
            HEADS=heads,
            DIM=head_dim,
            HEAD_BLOCK=4,
            DIM_BLOCK=_block(head_dim),
            KEYS=keys,
            SPLITS=splits,
            **self._options,
        )
        return out

    def noise_bits(self, draw: Draw, count: int) -> Tensor:
        key, bits = self.upload([draw.key]), self._empty(count, dtype=torch.int64)
        sampling.noise_kernel[(math.ceil(count / _SAMPLE_BLOCK),)](key, bits, count, _SAMPLE_BLOCK)
        return bits

    def _sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        rows, width = logits.shape
        blocks = math.ceil(width / _SAMPLE_BLOCK)
        packed = b"".join(struct.pack("=qd", draw.key, draw.temperature) for draw in draws)
        scores = self._empty(rows, blocks, dtype=torch.float64)
        winners = self._empty(rows, blocks, dtype=torch.int32)
        tokens = self._empty(rows, dtype=torch.int64)
        sampling.perturb_kernel[(rows, blocks)](
            *(logits, self._send(array("q", packed)), scores, winners, logits.stride(0), width),
            BLOCK=_SAMPLE_BLOCK,
            enable_fp_fusion=False,
        )
        sampling.pick_kernel[(rows,)](scores, winners, tokens, blocks, _block(blocks, least=256))
        return tokens

    def _log_softmax(self, logits: Tensor) -> Tensor:
        out = self._empty(*logits.shape)
        sampling.log_softmax_kernel[(len(out),)](
            logits, out, logits.stride(0), out.shape[1], **_WIDE
        )
        return out

    def filter(self, logits: Tensor, filters: Sequence[Filter]) -> None:
        plan = [x for it in filters for x in (it.row, it.temperature, it.top_k, it.top_p, it.reach)]
        shaping.filter_kernel[(len(filters),)](
            logits, self.upload(plan, torch.float64), logits.stride(0), logits.shape[1], **_WIDE
        )

    def resample(self, logits: Tensor, trials: Sequence[Trial], drafts: Tensor) -> None:
        plan: list[float] = []
        lines: list[Tensor] = []
        for row, temperature, uniform, proposed in trials:
            plan += (row, temperature, uniform, -1 if proposed is None else len(lines))
            if proposed is not None:
                lines.append(proposed)
        offered = torch.stack(lines) if lines else self._empty(1)
        shaping.rejection_kernel[(len(trials),)](
            *(logits, self.upload(plan, torch.float64), drafts, offered),
            *(logits.stride(0), logits.shape[1]),
            **_WIDE,
        )

    def accept(self, samples: Tensor, branches: Sequence[Branch]) -> list[Commit]:
        check_sample_count(len(samples), branches)
        if not branches:
            return []
        plan, lists, first = array("i"), array("i"), 0
        for branch in branches:
            depth, lists_at = len(branch.drafts), 6 * len(branches) + len(lists)
            budget = min(branch.budget, depth + 1)
            plan.extend((first, lists_at, depth, len(branch.stop_tokens), budget, branch.kv_length))
            lists.extend(branch.drafts)
            lists.extend(branch.stop_tokens)
            first += depth + 1
        width = max(plan[2::6]) + 1
        unread = next((it.unread.tokens for it in branches if it.unread), samples)
        out = self._empty(len(branches), 4 + 2 * width, dtype=torch.int32)
        sampling.accept_kernel[(len(branches),)](
            *(samples.contiguous(), unread, len(unread), self._send(plan + lists), out, width),
            BLOCK=_block(width, least=64),
            num_warps=1,
        )
        commits = []
        for branch, result in zip(branches, out.tolist(), strict=True):
            accepted, frontier, length, stop, *tokens = result
            if branch.unread:
                branch.unread.learn(branch.drafts, tokens[width : width + len(branch.drafts)])
            emitted = tuple(tokens[: accepted + frontier])
            commits.append(Commit(emitted, accepted, frontier > 0, length, stop > 0))
        return commits

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _send(self, numbers: "array[int]") -> Tensor:
        """`upload`, for numbers that are packed already."""
        dtype = torch.int64 if numbers.itemsize == 8 else torch.int32
        return torch.frombuffer(numbers, dtype=dtype).to(self.device, non_blocking=True)


def _block(size: int, least: int = 16) -> int:
    """The power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def _placement(rows: Rows) -> tuple[Tensor, Tensor, Tensor, int]:
    return rows.positions, rows.sequences, rows.tables, rows.tables.shape[1]


def _shapes(heads: int, pages: Pages) -> dict[str, int]:
    _, kv_heads, page_size, head_dim = pages.keys.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": head_dim,
        "DIM_BLOCK": _block(head_dim),
        "PAGE": page_size,
    }
