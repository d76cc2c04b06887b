"""The form for bundles that promise less than TokenEquality."""

import pytest
import torch

from specrelease_api.bundle import Bundle, Promise
from specrelease_runtime.assembly import settings_of
from specrelease_runtime.kernels.reference import ReferenceKernels
from tests.runtime.kernels.forms import WITH_CUBLAS, forms


@forms("cublas in the interpreter", WITH_CUBLAS)
@pytest.mark.parametrize("biased", [False, True])
def test_products_of_many_rows_match_the_reference(kernels, biased, monkeypatch):
    from specrelease_runtime.kernels.gpu import cublas

    for threshold in ("LINEAR_ROWS", "SWIGLU_ROWS"):
        monkeypatch.setattr(cublas, threshold, 3)
    generator, dtype = torch.Generator().manual_seed(0), kernels.activation_dtype(torch.bfloat16)
    x, first, second = torch.randn(3, 72, 64, generator=generator).to(kernels.device, dtype) / 2
    bias = x[:, 0].float().contiguous() if biased else None
    gate, up = kernels.pack(first, bias), kernels.pack(second, bias)

    def products(form):
        added = torch.ones(len(x), up.outputs, device=x.device)
        form.linear(x, up, add_to=added)
        return form.linear(x, gate), added, form.swiglu(x, gate, up)

    for ours, expected in zip(*map(products, (kernels, ReferenceKernels(x.device))), strict=True):
        tolerance = 1e-4 if ours.dtype == torch.float32 else 3e-2
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("promise", list(Promise))
def test_only_token_equality_asks_for_row_invariance(promise):
    parts = {"target": {"model": "a/b"}, "proposer": {"method": "ngram"}}
    bundle = Bundle.model_validate(parts | {"verifier": {"promise": promise.value}})
    assert settings_of(bundle, 9).row_invariant == (promise is Promise.TOKEN_EQUALITY)
