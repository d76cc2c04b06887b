"""The filters and the rejection verifier as Triton kernels, against the rules in plain torch."""

import math
import random

import pytest
import torch

from specrelease_runtime.kernels.noise import NO_TOKEN, Draw
from specrelease_runtime.kernels.reference import ReferenceKernels
from specrelease_runtime.kernels.shaping import Filter, Trial
from tests.runtime.kernels.forms import ON_GPU, forms

REFERENCE = ReferenceKernels(torch.device("cpu"))
WIDTH = 9001  # More than one block.
pytestmark = pytest.mark.filterwarnings("ignore:divide by zero encountered in log")
triton_forms = forms("interpreter", ON_GPU)


def random_logits(rows, seed=0):
    logits = 3 * torch.randn(rows, WIDTH + 3, generator=torch.Generator().manual_seed(seed))
    logits[:, 5] = -math.inf
    return logits


def filtered(kernels, logits, filters):
    result = logits.to(kernels.device, copy=True)
    kernels.filter(result[:, :WIDTH], filters)
    return result.cpu()


def resampled(kernels, logits, trials, drafts):
    result, device = logits.to(kernels.device, copy=True), kernels.device
    moved = [
        it if it.proposed is None else it._replace(proposed=it.proposed.to(device)) for it in trials
    ]
    kernels.resample(result[:, :WIDTH], moved, kernels.upload(drafts))
    return result.cpu()


@triton_forms
def test_filters_keep_what_the_reference_keeps_with_ties_and_touch_nothing_else(kernels):
    options = [(7, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.2), (0, 1, 1), (50, 0.8, 0.1)]
    options += [(2**31 - 1, 1, 0), (WIDTH - 1, 1, 0), (40, 1, 0), (0, 0.7, 0)]
    logits = random_logits(len(options) + 1)
    logits[-2:].round_()
    logits[1, 9] = -1e30
    filters = [Filter(row, 0.7, *option) for row, option in enumerate(options, 1)]
    assert torch.equal(filtered(kernels, logits, filters), filtered(REFERENCE, logits, filters))


@triton_forms
def test_a_draft_is_accepted_or_leaves_the_residual_as_in_the_reference(kernels):
    logits, chance = random_logits(13), random.Random(0)
    guesses = ((logits + random_logits(13, seed=1) / 3)[:, :WIDTH] / 0.8).softmax(1)
    trials = [
        Trial(row, 0.8, chance.random(), guesses[row] if row % 3 else None) for row in range(1, 13)
    ]
    drafts = guesses[1:].argmax(1).tolist()
    ours, expected = (resampled(form, logits, trials, drafts) for form in (kernels, REFERENCE))
    torch.testing.assert_close(ours.exp(), expected.exp(), rtol=1e-4, atol=1e-6)
    accepted = (ours[1:, :WIDTH].isfinite().sum(1) == 1).tolist()
    certain = [trial.proposed is None for trial in trials]
    assert len(set(zip(accepted, certain, strict=True))) == 4


@triton_forms
def test_a_draft_stands_where_rounding_leaves_no_residual(kernels):
    logits = random_logits(1)
    trial = Trial(0, 1.0, 0.9999, 1.01 * logits[0, :WIDTH].softmax(0))
    assert resampled(kernels, logits, [trial], [8])[0, :WIDTH].isfinite().nonzero() == 8


@triton_forms
def test_a_draft_model_that_gives_nan_leaves_the_target_s_distribution(kernels):
    logits, trial = random_logits(1), Trial(0, 1.0, 1e-9, torch.full((WIDTH,), math.nan))
    shares = resampled(kernels, logits, [trial], [0])[0, :WIDTH].exp()
    torch.testing.assert_close(shares, logits[0, :WIDTH].softmax(0))


@forms("reference", "interpreter", ON_GPU)
def test_a_target_with_no_finite_logit_accepts_nothing(kernels):
    logits = torch.tensor([[math.nan], [-math.inf]]).expand(2, WIDTH)
    logits = filtered(kernels, logits.contiguous(), [Filter(row, 1.0, 5, 0.5) for row in (0, 1)])
    logits = resampled(kernels, logits, [Trial(row, 1.0, 0.5) for row in (0, 1)], [3, 3])
    assert REFERENCE.sample(logits, [Draw(1.0)] * 2).tolist() == [NO_TOKEN] * 2
