import pytest

from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_api.findings import Verdict
from specrelease_evidence import goodput
from specrelease_evidence.gate import due_look
from specrelease_evidence.gate import judge as judge_table
from specrelease_evidence.table import Table
from tests.api.samples import pairs


def judge(evidence, gate):
    return judge_table(Table.of(evidence), gate)


def test_no_look_passes_over_a_rise_in_failures_that_it_cannot_yet_prove():
    look = judge(pairs(10, gain=0.5, errors=1), Gate()).look
    assert look.verdict == "Insufficient" and "the error rate is" in look.message


def test_the_gain_is_a_ratio_of_sums():
    def pair(fast, seconds):
        return Pair(
            ended_at=0,
            speculative=Block(tokens=fast * seconds, request_seconds=seconds),
            baseline=Block(tokens=10 * seconds, request_seconds=seconds),
        )

    # Nine near-idle pairs at +100% barely outweigh one busy pair at 0%.
    evidence = [pair(20, 1)] * 9 + [pair(10, 891)]
    assert goodput.gain(Table.of(evidence), alpha=0.01).estimate == pytest.approx(1)


def test_a_failure_gives_the_bound_that_crossed_its_threshold():
    judgement = judge(pairs(10, gain=-0.3), Gate())
    assert judgement.look.gain.estimate == pytest.approx(-30, abs=0.1)
    assert (judgement.harms[0].observed_value, judgement.harms[0].threshold) == (
        judgement.look.gain.upper,
        0,
    )


def test_empty_blocks_are_never_a_verdict():
    empty = [Pair(ended_at=0, speculative=Block(), baseline=Block())] * 10
    assert judge(empty, Gate()).look.verdict is Verdict.UNAVAILABLE


def test_a_tail_with_too_few_samples_is_no_pass():
    look = judge(pairs(10, gain=0.5), Gate(tail_quantile=0.999)).look
    assert (look.verdict, look.tail) == (Verdict.UNAVAILABLE, None)


def test_a_tail_that_may_be_too_high_is_no_pass_and_no_failure():
    evidence = pairs(8, gain=0.5) + pairs(2, gain=0.5, tpot=0.029)
    assert judge(evidence, Gate(tail_quantile=0.9)).look.verdict is Verdict.INSUFFICIENT


@pytest.mark.parametrize(
    ("gathered", "judged", "look"),
    [(9, 0, None), (10, 0, 10), (45, 0, 10), (45, 10, 15), (199, 160, None)],
)
def test_looks_are_taken_in_order_and_once(gathered, judged, look):
    assert due_look(Gate(), gathered, judged) == look


def test_every_harm_is_found_and_told():
    judgement = judge(pairs(10, gain=-0.3, tpot=0.2, errors=6, refused=6), Gate())
    assert [harm.reason_code for harm in judgement.harms] == [
        "GoodputBelowBaseline",
        "TailLatencyAboveMargin",
        "ErrorRateAboveMargin",
        "RefusalRateAboveMargin",
    ]
    assert all(harm.message in judgement.look.message for harm in judgement.harms)


@pytest.mark.parametrize("kind", ["refused", "abandoned"])
@pytest.mark.parametrize(
    ("blocks", "verdict"), [(2, Verdict.PASS), (4, Verdict.INSUFFICIENT), (10, Verdict.FAIL)]
)
def test_unserved_requests_are_harm_only_if_they_rise_pair_after_pair(kind, blocks, verdict):
    evidence = pairs(blocks, 0.5, requests=520, **{kind: 500}) + pairs(10 - blocks, 0.5)
    assert judge(evidence, Gate()).look.verdict is verdict
