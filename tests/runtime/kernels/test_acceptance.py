import random

import pytest
import torch

from specrelease_runtime.kernels.acceptance import Branch, Commit, accept_on_host
from specrelease_runtime.kernels.noise import NO_TOKEN
from specrelease_runtime.kernels.unread import Unread
from tests.runtime.kernels.forms import ON_GPU, forms

DRAFTS = (1, 2, 3, 4)
# The target's samples, the budget and the stop tokens, after 10 KV rows; and the commit.
CASES = {
    "first rejected": ([9, 2, 3, 4, 5], 99, (), Commit((9,), 0, True, 10, False)),
    "partly accepted": ([1, 2, 9, 4, 5], 99, (), Commit((1, 2, 9), 2, True, 12, False)),
    "all and a bonus": ([1, 2, 3, 4, 5], 2**40, (), Commit((1, 2, 3, 4, 5), 4, True, 14, False)),
    "budget of one": ([1, 2, 3, 4, 5], 1, (), Commit((1,), 1, False, 11, False)),
    "budget at the last draft": ([1, 2, 3, 4, 5], 4, (), Commit(DRAFTS, 4, False, 14, False)),
    "budget at the bonus": ([1, 2, 3, 4, 5], 5, (), Commit((1, 2, 3, 4, 5), 4, True, 14, False)),
    "stop among drafts": ([1, 2, 3, 4, 5], 99, {7, 2}, Commit((1, 2), 2, False, 12, True)),
    "stop as the correction": ([1, 9, 3, 4, 5], 99, [9], Commit((1, 9), 1, True, 11, True)),
    "stop that was rejected": ([1, 9, 3, 4, 5], 99, (2, 3), Commit((1, 9), 1, True, 11, False)),
}


@forms("c", "interpreter", ON_GPU)
def test_a_commit_is_the_accepted_prefix_cut_by_the_stopping_rule(kernels):
    samples = torch.tensor([case[0] for case in CASES.values()], device=kernels.device).flatten()
    branches = [Branch(DRAFTS, 10, budget, stops) for _, budget, stops, _ in CASES.values()]
    commits = dict(zip(CASES, kernels.accept(samples, branches), strict=True))
    assert commits == {name: case[3] for name, case in CASES.items()}


@forms("interpreter", ON_GPU)
def test_a_ragged_batch_is_accepted_on_the_device_as_on_the_host(kernels):
    chance = random.Random(0)
    samples, branches = [], []
    for depth in [0, 70, *chance.choices(range(8), k=30)]:
        target = chance.choices(range(20), k=depth + 1)
        drafts = [token + (chance.random() < 0.2) for token in target[:-1]]
        stops = chance.sample(range(20), chance.randrange(4))
        branches.append(Branch(drafts, chance.randrange(1000), chance.randint(1, 9), stops))
        samples += target
    on_device = torch.tensor(samples, device=kernels.device)
    assert kernels.accept(on_device, branches) == accept_on_host(samples, branches)


@forms("interpreter", ON_GPU)
def test_drafts_that_are_on_the_device_come_back_with_the_commits(kernels):
    unread = Unread(kernels.device)
    steps = [unread.add(kernels.upload(tokens)) for tokens in ([1, 5], [2, NO_TOKEN])]
    branches = [Branch(drafts, 10, 99, (), unread) for drafts in zip(*steps, strict=True)]
    commits = kernels.accept(kernels.upload([1, 2, 3, 5, 6, 7]), branches)
    assert [commit.tokens for commit in commits] == [(1, 2, 3), (5, 6)]
    unread.tokens.zero_()
    assert [unread.read(branch.drafts) for branch in branches] == [(1, 2), (5, 0)]


@forms(ON_GPU)
def test_acceptance_is_one_launch_and_one_read(kernels):
    samples, branches = torch.arange(40, device="cuda"), [Branch(DRAFTS, 10, 99, {7})] * 8
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        kernels.accept(samples, branches)
    on_device = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [name.split(" (")[0] for name in on_device] == [
        "Memcpy HtoD",
        "accept_kernel",
        "Memcpy DtoH",
    ]


@forms("c", "interpreter")
def test_a_wrong_count_of_samples_is_refused(kernels):
    with pytest.raises(ValueError, match="need 5 target samples, not 4"):
        kernels.accept(torch.tensor(DRAFTS), [Branch(DRAFTS, 0, 9)])


def test_a_branch_with_no_budget_cannot_be_made():
    with pytest.raises(ValueError, match="budget"):
        Branch(DRAFTS, 10, 0)
