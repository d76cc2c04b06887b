"""Each kernel of a decoder layer: close to the reference, and bit-equal across batches."""

import math

import pytest
import torch

from specrelease_runtime.kernels.operands import Norm, Rows
from specrelease_runtime.kernels.reference import ReferenceKernels
from tests.runtime.kernels.forms import C_FORMS, INVARIANT_FORMS, ON_GPU, WITH_CUBLAS, forms

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def random(kernels, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(hash(shape) % 2**32)
    return torch.randn(shape, generator=generator).to(kernels.device, dtype)


def assert_close(actual, expected):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def products(kernels, x, weights, bias):
    gate, up = (kernels.pack(weight, bias) for weight in weights)
    added = kernels.linear(x, up, add_to=torch.ones(len(x), up.outputs, device=x.device))
    return kernels.linear(x, gate), added, kernels.swiglu(x, gate, up)


@forms(*INVARIANT_FORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 256), (101, 75, 41)])
def test_products_and_embeddings_match_the_reference(kernels, dtype, rows, outputs, inputs):
    reference = ReferenceKernels(kernels.device)
    x = random(kernels, rows, inputs, dtype=kernels.activation_dtype(dtype))
    weights = random(kernels, 2, outputs, inputs, dtype=dtype) / 4
    bias = random(kernels, outputs) if rows > 1 else None
    for pair in zip(*(products(k, x, weights, bias) for k in (kernels, reference)), strict=True):
        assert_close(*pair)
    tokens = torch.tensor([0, outputs - 1, 17], dtype=torch.int32, device=kernels.device)
    assert torch.equal(kernels.embed(kernels.pack(weights[0]), tokens), weights[0][tokens].float())


@forms(*INVARIANT_FORMS, "reference", WITH_CUBLAS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 256), (101, 75, 41)])
def test_int8_weights_are_the_nearest_multiples_of_their_scales(kernels, rows, outputs, inputs):
    weight, bias = random(kernels, outputs, inputs, dtype=torch.bfloat16), random(kernels, outputs)
    weight[3] = 0
    matrix = kernels.quantize(weight, bias)
    held = kernels.embed(matrix, torch.arange(outputs, dtype=torch.int32, device=kernels.device))
    assert ((held - weight).abs() <= weight.float().abs().amax(1, keepdim=True) / 253).all()
    x = random(kernels, rows, inputs, dtype=kernels.activation_dtype(torch.int8))
    expected = x.float() @ held.T + bias
    assert_close(kernels.linear(x, matrix), expected)
    gated = torch.nn.functional.silu(expected) * expected
    torch.testing.assert_close(
        kernels.swiglu(x, matrix, matrix).float(), gated, rtol=0.02, atol=0.01
    )


def read_back(kernels, matrix):
    """A matrix's weights as an embedding gives them, and as a product does."""
    tokens = torch.arange(matrix.outputs, dtype=torch.int32)
    return kernels.embed(matrix, tokens), kernels.linear(torch.eye(matrix.inputs), matrix).T


@forms(*C_FORMS)
def test_bfloat16_takes_twelve_bits_a_weight_and_loses_nothing(kernels):
    weight = random(kernels, 64, 300, dtype=torch.bfloat16)
    weight *= 2.0 ** (torch.arange(64)[:, None] % 50 - 40)
    # Each power of two from an output's largest weight down, to well past the narrow range.
    weight[40, 110:140] = -7.03125 * 0.5 ** torch.arange(30)
    weight[63, -1], weight[5] = 1e-20, 0
    matrix = kernels.pack(weight)
    assert matrix.data.nbytes < 0.77 * weight.nbytes
    assert all(torch.equal(held, weight.float()) for held in read_back(kernels, matrix))


@forms(*C_FORMS)
def test_weights_too_widely_spread_to_narrow_keep_sixteen_bits(kernels):
    weight = random(kernels, 32, 48).mul(10).exp2().bfloat16()
    matrix = kernels.pack(weight)
    assert matrix.data.nbytes == weight.nbytes
    assert all(torch.equal(held, weight.float()) for held in read_back(kernels, matrix))


@forms(*C_FORMS)
@pytest.mark.parametrize("value", [math.nan, -math.inf, 3e38])
def test_a_broken_weight_spoils_its_own_output_and_no_other(kernels, value):
    weight, x = random(kernels, 600, 16, dtype=torch.bfloat16), torch.full((1, 16), 0.5)
    weight[7, 3] = value
    actual, expected = kernels.linear(x, kernels.pack(weight)), x @ weight.float().T
    torch.testing.assert_close(actual, expected, equal_nan=True)


@forms(*C_FORMS)
def test_a_product_row_is_bit_equal_in_every_tile_on_a_cpu(kernels):
    x, weights = random(kernels, 200, 136), random(kernels, 2, 90, 136, dtype=torch.bfloat16)
    weights[:, ::9, 50] *= 2**-16  # Strays, which are summed apart.
    whole = products(kernels, x, weights, None)
    for count in [*range(1, 14), 97]:
        for part, everything in zip(
            products(kernels, x[-count:], weights, None), whole, strict=True
        ):
            assert torch.equal(part, everything[-count:])


@forms(ON_GPU)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (6144, 1024), (16384, 576)])
def test_a_product_row_is_bit_equal_in_every_tile_on_a_gpu(kernels, dtype, outputs, inputs):
    x = random(kernels, 1100, inputs, dtype=dtype)
    weights = random(kernels, 2, outputs, inputs, dtype=dtype) / 32
    whole = products(kernels, x, weights, None)
    assert_close(whole[0], (x.double() @ weights[0].double().T).float())
    for count in (1, 6, 17, 33, 65, 129, 257, 600):
        for part, everything in zip(
            products(kernels, x[-count:], weights, None), whole, strict=True
        ):
            assert torch.equal(part, everything[-count:])


@forms(*INVARIANT_FORMS)
@pytest.mark.parametrize("width", [7, 576])
def test_norm_matches_the_reference_and_ignores_other_rows(kernels, width):
    x, norm = random(kernels, 5, width), Norm(random(kernels, width), 0.1)
    normed = kernels.norm(x, norm, torch.float32)
    assert_close(normed, ReferenceKernels(kernels.device).norm(x, norm, torch.float32))
    assert torch.equal(kernels.norm(x[3:4].clone(), norm, torch.float32), normed[3:4])


class Attention:
    """Two sequences' projections, fed through rope, the KV write and attention in any order."""

    LENGTH = 600

    def __init__(self, kernels, shape, page_size, window):
        self.kernels, self.window = kernels, window
        heads, kv_heads, dim = shape
        self.qkv = random(kernels, 2, self.LENGTH, (heads + 2 * kv_heads) * dim)
        angles = random(kernels, self.LENGTH, dim // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], 1)
        self.norms = [Norm(1 + scale / 4, 1e-3) for scale in random(kernels, 2, dim)]
        count = 2 * math.ceil(self.LENGTH / page_size)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(page_size))
        self.tables = order.view(2, -1).to(kernels.device, torch.int32)
        dtype = kernels.activation_dtype(torch.bfloat16)
        self.pages = kernels.allocate_pages((count, kv_heads, page_size, dim), dtype)
        # Whatever a page held before must not leak into a result.
        self.pages.keys.fill_(math.nan)
        self.pages.values.fill_(math.nan)

    def store(self, kernels, spans):
        pairs = [(sequence, at) for sequence, span in spans.items() for at in span]
        sequences, positions = torch.tensor(pairs, device=kernels.device).int().T.contiguous()
        rows = Rows(positions, positions, sequences, self.tables, positions)
        qkv = self.qkv[sequences, positions]
        return kernels.rotate_and_store(qkv, self.rope, rows, self.pages, *self.norms), rows

    def prefill(self, spans):
        self.store(ReferenceKernels(self.kernels.device), spans)
        return self

    def run(self, spans):
        return self.kernels.attend(*self.store(self.kernels, spans), self.pages, self.window)


@forms(*INVARIANT_FORMS)
@pytest.mark.parametrize(
    ("shape", "page_size", "window"),
    [((6, 2, 64), 16, 0), ((1, 1, 128), 32, 70), ((7, 1, 22), 5, 3)],
)
def test_rope_and_ragged_attention_match_the_reference(kernels, shape, page_size, window):
    ours, reference = (
        Attention(form, shape, page_size, window).prefill({0: range(573)})
        for form in (kernels, ReferenceKernels(kernels.device))
    )
    spans = {0: range(573, 578), 1: range(3)}
    assert_close(ours.run(spans), reference.run(spans))
    for name in ("keys", "values"):
        assert_close(*(getattr(side.pages, name).nan_to_num(9) for side in (ours, reference)))


@forms(*INVARIANT_FORMS)
@pytest.mark.parametrize("window", [0, 66])
def test_attention_is_bit_equal_whatever_the_batch_and_the_paging(kernels, window):
    together, alone = (
        Attention(kernels, (3, 1, 64), page_size, window).prefill({0: range(574)})
        for page_size in (16, 3)
    )
    rows = together.run({1: range(2), 0: range(574, 579)})[2:]
    for row, position in zip(rows, range(574, 579), strict=True):
        assert torch.equal(alone.run({0: [position]})[0], row)
