import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_pod.fault import FaultError, FaultKind
from specrelease_runtime.engine.ledger import CacheState, DraftVerdict, Ledger, apply, settle
from specrelease_runtime.engine.request import Finish, Request
from specrelease_runtime.kernels.acceptance import Branch, accept_on_host

EOS = 99
DRAFTS = (1, 2, 3, 4)


def decoding(budget=100, known=10):
    request = Request(0, (7,) * (known - 1), budget + 1, stop_tokens=frozenset({EOS}))
    state = CacheState.SPEC_DISABLED_SYNCED
    return Ledger(request, [7] * known, known - 1, known - 1, state)


def round_of(ledger, drafts, samples):
    """With a sequential drafter, which has not read its own last draft."""
    known = len(ledger.tokens)
    (kept,) = accept_on_host(samples, [Branch(drafts, known, ledger.remaining, {EOS})])
    read = known + len(drafts) - 1 if drafts else ledger.draft_length
    return settle(ledger, 1, drafts, read, DraftVerdict(kept.tokens, kept.accepted))


@pytest.mark.parametrize(
    ("drafts", "samples", "budget", "lengths", "state"),
    [
        pytest.param(DRAFTS, (1, 2, 8, 0, 0), 9, (13, 12, 12), "TARGET_FRONTIER", id="partial"),
        pytest.param(DRAFTS, (8, 0, 0, 0, 0), 9, (11, 10, 10), "TARGET_FRONTIER", id="none"),
        pytest.param(DRAFTS, (1, 2, 3, 4, 5), 9, (15, 14, 13), "DRAFT_BEHIND", id="all"),
        pytest.param(DRAFTS, (1, 2, 3, 4, 5), 4, (14, 14, 13), "FINISHED", id="cap at last draft"),
        pytest.param(DRAFTS, (1, 2, 3, 4, 5), 5, (15, 14, 13), "FINISHED", id="cap at bonus"),
        pytest.param(DRAFTS, (1, 2, 3, 4, EOS), 9, (15, 14, 13), "FINISHED", id="EOS at bonus"),
        pytest.param((1, EOS, 3), (1, EOS, 3, 4), 9, (12, 12, 12), "FINISHED", id="EOS in drafts"),
        pytest.param((), (5,), 9, (11, 10, 9), "SPEC_DISABLED_UNSYNCED", id="K=0"),
    ],
)
def test_a_round_from_ten_tokens_leaves_these_prefixes(drafts, samples, budget, lengths, state):
    commit = round_of(decoding(budget), drafts, samples)
    assert (commit.lengths, commit.state) == (lengths, state)


TOKENS = st.sampled_from([1, 1, 1, 1, 1, 2, 2, EOS])
ROUNDS = st.integers(0, 6).flatmap(
    lambda depth: st.tuples(st.tuples(*[TOKENS] * depth), st.tuples(*[TOKENS] * (depth + 1)))
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 30), st.lists(ROUNDS, min_size=1, max_size=10))
def test_any_run_of_rounds_keeps_the_three_prefixes(budget, rounds):
    ledger = decoding(budget)
    for drafts, samples in rounds:
        before = ledger.lengths
        expected, agreed = [], 0
        for draft, sample in zip((*drafts, None), samples, strict=True):
            expected.append(sample)
            agreed += draft == sample
            if draft != sample or sample == EOS or len(expected) == ledger.remaining:
                break
        commit = round_of(ledger, drafts, samples)
        assert ledger.lengths == before, "settling must change nothing"
        apply(ledger, commit)

        known = before.output
        draft = known + min(agreed, len(drafts) - 1) if drafts else before.draft
        assert ledger.tokens[known:] == expected
        assert ledger.lengths == (known + len(expected), known + agreed, draft)
        stopped = Finish.STOP if expected[-1] == EOS else None
        assert commit.finish == (stopped or (None if ledger.remaining else Finish.LENGTH))
        if commit.finish:
            break


@pytest.mark.parametrize(
    ("rows", "read", "verdict", "kind"),
    [
        pytest.param(
            1, 13, DraftVerdict((1, 9, 5), 2), FaultKind.INVALID_VERDICT, id="not a prefix"
        ),
        pytest.param(1, 13, DraftVerdict((1, 2), 2), FaultKind.INVALID_VERDICT, id="no frontier"),
        pytest.param(
            1, 13, DraftVerdict((1, 8, 8), 1), FaultKind.INVALID_VERDICT, id="two frontiers"
        ),
        pytest.param(1, 13, DraftVerdict(), FaultKind.INVALID_VERDICT, id="no token"),
        pytest.param(1, 13, DraftVerdict((EOS, 2), 0), FaultKind.INVALID_VERDICT, id="past EOS"),
        pytest.param(
            1, 13, DraftVerdict((*DRAFTS, 5), 4), FaultKind.INVALID_VERDICT, id="past the cap"
        ),
        pytest.param(2, 13, DraftVerdict((8,), 0), FaultKind.CACHE_INVARIANT, id="unknown rows"),
        pytest.param(
            1, 9, DraftVerdict((8,), 0), FaultKind.INVALID_PROPOSAL, id="stale draft cache"
        ),
    ],
)
def test_a_round_that_breaks_an_invariant_is_refused(rows, read, verdict, kind):
    with pytest.raises(FaultError) as raised:
        settle(decoding(budget=4), rows, DRAFTS, read, verdict)
    assert raised.value.fault.kind is kind


@pytest.mark.parametrize(
    ("rows", "read", "verdict", "numbers"),
    [
        pytest.param(1, 13, DraftVerdict((1, 9, 5), 2), (2, 1), id="accepted, against agreed"),
        pytest.param(
            1, 13, DraftVerdict((EOS, 2), 0), (2, 1), id="tokens, against those up to EOS"
        ),
        pytest.param(2, 13, DraftVerdict((8,), 0), (2, 1), id="rows, against unread tokens"),
        pytest.param(1, 9, DraftVerdict((8,), 0), (9, 10), id="read too little"),
        pytest.param(1, 15, DraftVerdict((8,), 0), (15, 14), id="read too much"),
    ],
)
def test_a_fault_gives_the_value_and_the_very_bound_that_it_crossed(rows, read, verdict, numbers):
    with pytest.raises(FaultError) as raised:
        settle(decoding(), rows, DRAFTS, read, verdict)
    assert (raised.value.fault.observed, raised.value.fault.threshold) == numbers


@pytest.mark.parametrize("state", ["PREFILLING", "PREEMPTED", "FINISHED"])
def test_only_a_decoding_request_may_take_drafts(state):
    ledger = decoding()
    ledger.state = CacheState(state)
    with pytest.raises(FaultError, match=f"from {state} to ALIGNED"):
        round_of(ledger, DRAFTS, (1, 2, 3, 4, 5))


def test_a_ledger_never_prints_its_tokens():
    assert "12345" not in repr(Ledger(Request(0, (12345,), 1), [12345]))
