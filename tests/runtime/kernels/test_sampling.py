import math

import pytest
import torch

from specrelease_runtime.kernels.noise import NO_TOKEN, Draw
from specrelease_runtime.kernels.reference import ReferenceKernels
from tests.runtime.kernels.forms import C_FORMS, INVARIANT_FORMS, ON_GPU, forms

every_form = forms(*INVARIANT_FORMS, "reference")
REFERENCE = ReferenceKernels(torch.device("cpu"))


def random_logits(rows, width):
    return 3 * torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def sample(kernels, logits, draws, limit=None):
    return kernels.sample(torch.as_tensor(logits).to(kernels.device), draws, limit).tolist()


@every_form
def test_noise_bits_are_the_same_in_every_form(kernels):
    for draw in (Draw(), Draw(1.0, seed=-5, choice=2, position=70_000, stream=1)):
        assert kernels.noise_bits(draw, 1500).tolist() == [draw.bits(i) for i in range(1500)]


def test_noise_never_changes_because_seeded_output_depends_on_it():
    assert Draw(seed=1, choice=2, position=3, stream=4).bits(5) == 2276862304259102


def test_each_part_of_the_key_gives_other_noise_and_the_temperature_does_not():
    draws = [Draw(), Draw(seed=1), Draw(choice=1), Draw(position=1), Draw(stream=1)]
    assert len({draw.bits(token) for draw in draws for token in range(100)}) == 500
    assert Draw(temperature=2.0, seed=2**64).bits(0) == Draw().bits(0)


@every_form
def test_a_sample_is_the_argmax_of_tempered_logits_and_gumbel_noise(kernels):
    logits = random_logits(12, 2500)
    draws = [Draw((0.0, 0.3, 1.0, 5.0)[row % 4], seed=row, position=7) for row in range(12)]
    expected = []
    for row, draw in zip(logits.double(), draws, strict=True):
        if draw.temperature:
            uniform = (REFERENCE.noise_bits(draw, 2500).double() + 0.5) / 2**52
            row = row / draw.temperature - (-uniform.log()).log()
        expected.append(int(row[:2100].argmax()))
    assert sample(kernels, logits, draws, 2100) == expected


@forms(*C_FORMS, ON_GPU)
def test_samples_from_a_real_sized_vocabulary_equal_the_reference(kernels):
    logits, draws = random_logits(24, 128_256), [Draw(1.0 + seed % 3, seed) for seed in range(24)]
    assert sample(kernels, logits, draws) == sample(REFERENCE, logits, draws)


@forms("c", ON_GPU)
def test_samples_follow_the_softmax_down_to_rare_tokens(kernels):
    count, logits = 60_000, torch.tensor([0.0, -0.5, -1.0, -2.0, -3.5, -5.0])
    draws = [Draw(0.7, seed=index % 100, position=index // 100) for index in range(count)]
    seen = torch.tensor(sample(kernels, logits.expand(count, -1), draws)).bincount(minlength=6)

    def chi_squared(temperature):
        expected = count * (logits / temperature).softmax(0)
        return ((seen - expected) ** 2 / expected).sum()

    assert chi_squared(0.7) < 20.5 < chi_squared(0.73)  # The 99.9% point at 5 degrees of freedom.


@every_form
def test_the_lowest_index_wins_a_greedy_tie(kernels):
    logits = torch.zeros(2, 3000)
    logits[0, [2900, 1500, 1501]] = 1
    assert sample(kernels, logits, [Draw()] * 2) == [1500, 0]


@every_form
@pytest.mark.parametrize("temperature", [0.0, 1e-30, 1.0, 1e6])
def test_padding_masked_and_nan_tokens_are_never_sampled(kernels, temperature):
    logits = [[math.nan, -math.inf, -1e30, 50.0], [math.nan, -math.inf, math.nan, 50.0]]
    assert sample(kernels, logits, [Draw(temperature)] * 2, 3) == [2, NO_TOKEN]


@forms(*INVARIANT_FORMS)
def test_log_softmax_matches_the_reference_and_ignores_other_rows(kernels):
    logits = random_logits(3, 9001).to(kernels.device)
    logits[:, 5] = -math.inf
    result = kernels.log_softmax(logits, 8999)
    torch.testing.assert_close(result, logits[:, :8999].double().log_softmax(1).float())
    assert torch.equal(kernels.log_softmax(logits[1:2], 8999), result[1:2])
    assert torch.equal(kernels.log_softmax(logits[1:2, :8999].clone()), result[1:2])


@every_form
def test_no_rows_give_no_results(kernels):
    logits = torch.empty(0, 9, device=kernels.device)
    assert kernels.accept(kernels.sample(logits, []), []) == []
    assert kernels.log_softmax(logits, 4).shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Draw(-1.0), "temperature"),
        (lambda: Draw(math.nan), "temperature"),
        (lambda: REFERENCE.sample(torch.zeros(2, 4), [Draw()]), "as many draws"),
        (lambda: REFERENCE.sample(torch.zeros(1, 4).half(), [Draw()]), "float32"),
        (lambda: REFERENCE.log_softmax(torch.zeros(1, 4), 0), "vocab_limit"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
