import pytest
import torch
from transformers.generation import logits_process as reference

from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.sampling import RowContext, shape

PROMPT, OUTPUT, DRAFTS = (1, 2), (3, 3), (4, 3)


def shaped(kernels, row, stop_tokens=(), **sampling):
    request = Request(0, PROMPT, 99, Sampling(**sampling), frozenset(stop_tokens))
    row = row.to(kernels.device, copy=True)
    shape(kernels, row[None], [RowContext(request, [*PROMPT, *OUTPUT], DRAFTS)])
    return row.cpu()


@pytest.mark.parametrize("spread", [0.3, 3.0])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(7, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.2), (0, 1, 1), (50, 0.8, 0.1), (9999, 1, 0)],
)
def test_filters_keep_the_tokens_that_transformers_keeps(target_model, spread, top_k, top_p, min_p):
    row = spread * torch.randn(2000, generator=torch.Generator().manual_seed(0))
    expected = row[None] / 0.7
    for warper in (
        reference.TopKLogitsWarper(top_k or len(row)),
        reference.TopPLogitsWarper(float(top_p)),
        reference.MinPLogitsWarper(float(min_p)),
    ):
        expected = warper(None, expected)
    ours = shaped(target_model.kernels, row, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p)
    assert torch.equal(ours.isfinite(), expected[0].isfinite())


def test_penalties_count_earlier_drafts_as_output_and_spare_the_prompt(target_model):
    row = shaped(target_model.kernels, torch.zeros(6), frequency_penalty=1, presence_penalty=0.5)
    assert row.tolist() == [0, 0, 0, -3.5, -1.5, 0]


def test_the_repetition_penalty_is_that_of_transformers(target_model):
    row = torch.tensor([1.0, -1, 2, -2, 3, 4])
    history = torch.tensor([[*PROMPT, *OUTPUT, *DRAFTS]])
    expected = reference.RepetitionPenaltyLogitsProcessor(1.5)(history, row[None].clone())[0]
    assert torch.equal(shaped(target_model.kernels, row, repetition_penalty=1.5), expected)


def test_a_bias_is_added_before_the_filters(target_model):
    options = {"logit_bias": ((0, 9.0),), "temperature": 1.0, "top_k": 1}
    row = shaped(target_model.kernels, torch.arange(6.0), **options)
    assert row.isfinite().tolist() == [True] + [False] * 5


@pytest.mark.parametrize(("min_tokens", "may_stop"), [(4, True), (5, False)])
def test_stop_tokens_are_barred_until_min_tokens_with_drafts_counted(
    target_model, min_tokens, may_stop
):
    row = shaped(target_model.kernels, torch.zeros(6), stop_tokens={5}, min_tokens=min_tokens)
    assert row[5].isfinite() == may_stop
