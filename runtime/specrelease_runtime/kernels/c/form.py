"""The kernels' interface, over the compiled library."""

import platform
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specrelease_runtime.kernels.c import library
from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.interface import Forward, Kernels
from specrelease_runtime.kernels.memory import allocate, trim_heap
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.operands import Layer, Matrix, Norm, Pages, Rows, Weights

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int8)
_NARROW = len(_DTYPES)
_STRIP = 16
# With more strays than this, they would cost more time than narrowing saves.
_MOST_STRAYS = 1 / 256


@dataclass(frozen=True, eq=False, kw_only=True)
class _Narrow(Matrix):
    """A bfloat16 matrix in 12 bits a weight, with nothing lost. See `panels.h`."""

    strays: Tensor  # [strays, 3] 32-bit words
    stray_starts: Tensor  # [outputs + 1] int64


def instruction_sets() -> list[str]:
    """Those that this processor runs, the fastest first. Raises `LibraryError`."""
    find_form = library.load_library().find_form
    return [name for name in ("avx512", "avx2", "portable") if find_form(name.encode())]


class CKernels(Kernels):
    name = "c"
    device = torch.device("cpu")
    row_invariant = True

    def __init__(self, instruction_set: str | None = None) -> None:
        self._library = library.load_library()
        chosen = instruction_set or instruction_sets()[0]
        if chosen not in instruction_sets():
            raise library.LibraryError(f"this processor does not run {chosen}")
        self._form = self._library.find_form(chosen.encode()).contents
        self._library.set_threads(thread_count())
        # Torch's idle threads spin, and would take the cores from ours.
        torch.set_num_threads(1)
        machine = platform.machine().lower().replace("_", "-")
        self.hardware_class = f"cpu-{machine if chosen == 'portable' else chosen}"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        weight = weight.contiguous()
        matrix = Matrix(weight, outputs, inputs, bias)
        if weight.dtype == torch.bfloat16:
            matrix = self._narrowed(matrix)
        panel, lines = self._form.panel, -(-inputs // _STRIP) * _STRIP
        shape = (
            -(-outputs // panel),
            lines * 3 // 4 if isinstance(matrix, _Narrow) else lines,
            panel,
        )
        matrix = replace(matrix, data=allocate(shape, weight.dtype, self.device))
        self._form.pack(_matrix(matrix), _address(weight, weight.dtype))
        return matrix

    def _narrowed(self, plain: Matrix) -> Matrix:
        """The same unpacked matrix with its scales and room for its strays, if those are few."""
        starts = torch.empty(plain.outputs + 1, dtype=torch.int64)
        fields: dict[str, Any] = vars(plain) | {"scales": _empty(plain.outputs)}
        narrow = _Narrow(**fields, strays=_empty(0, 3), stray_starts=starts)
        count = self._form.survey(_matrix(narrow), _address(plain.data, torch.bfloat16))
        if count > _MOST_STRAYS * plain.data.numel():
            return plain
        return replace(narrow, strays=_empty(count, 3))

    def allocate_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Pages:
        pages = super().allocate_pages(shape, dtype)
        # With positions innermost, one vector scores many keys.
        return Pages(pages.keys.view(*shape[:-2], shape[-1], shape[-2]).mT, pages.values)

    def bind(self, weights: Weights, pages: Pages) -> Forward:
        trim_heap()  # Loading leaves a matrix's worth of freed memory for each layer.
        layers = [_layer(layer, pages.layer(index)) for index, layer in enumerate(weights.layers)]
        decoder = library.Decoder(
            _matrix(weights.embedding),
            _matrix(weights.head),
            _norm(weights.norm),
            _address(weights.rope),
            (library.Layer * len(layers))(*layers),
            len(layers),
        )
        decoder.owners = (weights, pages)  # It holds bare addresses into them.

        def forward(rows: Rows) -> Tensor:
            logits = _empty(len(rows.wanted), weights.head.outputs)
            _check(self._library.forward(self._form, decoder, _rows(rows), _address(logits)))
            return logits

        return forward

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        out = _empty(len(tokens), matrix.inputs)
        self._form.embed(_matrix(matrix), _address(tokens, torch.int32), len(out), _address(out))
        return out

    def norm(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        out = torch.empty_like(x)
        self._form.norm(_address(x), *x.shape, _norm(norm), _address(out))
        return out.to(dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        add = add_to is not None
        out = _empty(len(x), matrix.outputs) if add_to is None else add_to
        _check(self._form.linear(_address(x), len(x), _matrix(matrix), None, add, _address(out)))
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        out = _empty(len(x), gate.outputs)
        _check(
            self._form.linear(_address(x), len(x), _matrix(gate), _matrix(up), False, _address(out))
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
        queries = _empty(len(qkv), heads, head_dim)
        operands = (_rows(rows), _pages(pages), _norm(query_norm), _norm(key_norm))
        self._form.rotate(_address(qkv), heads, _address(rope), *operands, _address(queries))
        return queries

    def attend(self, queries: Tensor, rows: Rows, pages: Pages, window: int = 0) -> Tensor:
        out = torch.empty_like(queries)
        operands = (queries.shape[1], _rows(rows), _pages(pages), window)
        _check(self._form.attend(_address(queries), *operands, _address(out)))
        return out.flatten(1)

    def noise_bits(self, draw: Draw, count: int) -> Tensor:
        bits = torch.empty(count, dtype=torch.int64)
        self._library.noise_bits(draw.key, count, bits.data_ptr())
        return bits

    def _sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        temperatures = array("d", [draw.temperature for draw in draws])
        keys = array("q", [draw.key if draw.temperature else 0 for draw in draws])
        tokens = torch.empty(len(draws), dtype=torch.int64)
        addresses = (temperatures.buffer_info()[0], keys.buffer_info()[0], tokens.data_ptr())
        self._form.sample(*_logits(logits), *addresses)
        return tokens

    def _log_softmax(self, logits: Tensor) -> Tensor:
        out = _empty(*logits.shape)
        self._form.log_softmax(*_logits(logits), _address(out))
        return out


def _check(allocated: bool) -> None:
    if not allocated:
        raise MemoryError("the C kernels could not allocate their scratch memory")


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"the C kernels need a contiguous {dtype} tensor in host memory")
    return tensor.data_ptr()


def _logits(logits: Tensor) -> tuple[int, int, int, int]:
    return logits.data_ptr(), logits.shape[0], logits.stride(0), logits.shape[1]


def _matrix(matrix: Matrix) -> library.Matrix:
    data, dtype = matrix.data.data_ptr(), _DTYPES.index(matrix.data.dtype)
    strays = starts = None
    if isinstance(matrix, _Narrow):
        strays, starts = _address(matrix.strays), _address(matrix.stray_starts, torch.int64)
        dtype = _NARROW
    vectors = _address(matrix.bias), _address(matrix.scales), strays, starts
    return library.Matrix(data, *vectors, matrix.outputs, matrix.inputs, dtype)


def _norm(norm: Norm | None) -> library.Norm:
    return library.Norm(_address(norm.scale), norm.epsilon) if norm else library.Norm()


def _pages(pages: Pages) -> library.Pages:
    return library.Pages(_address(pages.keys.mT), _address(pages.values), *pages.keys.shape[1:])


def _rows(rows: Rows) -> library.Rows:
    tensors = (rows.tokens, rows.positions, rows.sequences, rows.tables, rows.wanted)
    addresses = [_address(tensor, torch.int32) for tensor in tensors]
    return library.Rows(*addresses, len(rows.tokens), rows.tables.shape[1], len(rows.wanted))


def _layer(layer: Layer, pages: Pages) -> library.Layer:
    norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
    matrices = (layer.qkv, layer.output, layer.gate, layer.up, layer.down)
    return library.Layer(*map(_norm, norms), *map(_matrix, matrices), _pages(pages), layer.window)
