import pytest

from specrelease_evidence.evaluation.experiment import ReplyOutcome
from specrelease_evidence.evaluation.report import report_of
from specrelease_evidence.evaluation.verdicts import decide
from tests.evidence.evaluation.made_up import MATRIX, altered, experiment

GOOD = {"k": (1.5, 1.1, 1.1)}


def told(manifest, trials):
    (decision,) = decide(manifest, trials)
    return f"{decision.verdict}: {decision.reasons[0]}"


def everywhere(trial):
    return True


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        ((1.5, 1.02, 1), "Pass"),
        ((1.5, 1.02, 0.3), "Pass"),
        ((1.03, 1.5, 3), "Insufficient"),
        ((1.5, 0.95, 1), "Insufficient"),
        ((1.5, 0.8, 1), "Fail"),
        ((0.9, 1.5, 1), "Fail"),
    ],
)
def test_the_primary_cells_decide_and_an_exploratory_one_never_does(speeds, verdict):
    assert told(*experiment({"k": speeds})).startswith(verdict)


def test_what_one_candidate_would_prove_alone_is_not_proven_among_many():
    manifest, trials = experiment(dict.fromkeys("abcdefgh", (1.08,)), matrix=MATRIX[:1], seed=1)
    claims = [decision.claims[0] for decision in decide(manifest, trials)]
    lucky = [claim for claim in claims if claim.p_value < 0.025 and not claim.proven]
    alone = manifest.replace(
        policies=[it for it in manifest.policies if it.name in ("base", lucky[0].candidate)]
    )
    assert told(alone, trials).startswith("Pass")


def test_evidence_is_judged_only_at_a_planned_look():
    manifest, trials = experiment(GOOD, looks=[10, 40], spending="pocock")

    def after(blocks):
        return report_of(manifest, [trial for trial in trials if trial.block < blocks])

    assert (after(9).decisions[0].verdict, after(9).ending) == ("Insufficient", "interrupted")
    assert (after(10).decisions[0].verdict, after(10).ending) == ("Pass", "stopped")
    assert after(25).decisions[0].claims == after(10).decisions[0].claims
    assert after(10).decisions[0].alpha < 0.01


def test_one_changed_reply_fails_even_in_an_exploratory_cell():
    manifest, trials = experiment(GOOD)
    trials = altered(trials, "k", lambda it: (it.cell, it.block) == (2, 3), keeps_promise=False)
    assert told(manifest, trials).startswith("Fail: 1 of 300 replies differ")


@pytest.mark.parametrize(
    ("policy", "count", "changes", "start"),
    [
        (
            "k",
            1,
            {"outcome": ReplyOutcome.TIMEOUT},
            "Fail: open loop at 1/s: the share of unfinished",
        ),
        (
            "k",
            12,
            {"outcome": ReplyOutcome.FAILED},
            "Fail: open loop at 1/s: the share of unfinished",
        ),
        ("k", 2, {"tpot": 0.1}, "Fail: open loop at 1/s: the tail"),
        ("k", 12, {"ttft": 0.2}, "Fail: open loop at 1/s: time to first token"),
        ("k", 12, {"tpot": None}, "Unavailable: open loop at 1/s: too few requests"),
        ("k", 12, {"keeps_promise": None}, "Unavailable: no reply could be checked"),
        ("k", 1, {"foreign": True}, "Unavailable: open loop at 1/s: another release"),
        ("k", 1, {"outcome": ReplyOutcome.UNSENT}, "Unavailable: open loop at 1/s: the generator"),
        ("base", 1, {"lag": 0.2}, "Unavailable: open loop at 1/s: the generator"),
        ("base", 3, {"outcome": ReplyOutcome.SHED}, "Unavailable: open loop at 1/s: the baseline"),
    ],
)
def test_a_gain_does_not_pass_beside_harm_or_flawed_evidence(policy, count, changes, start):
    manifest, trials = experiment(GOOD)
    trials = altered(trials, policy, everywhere, count, **changes)
    assert told(manifest, trials).startswith(start)
    assert bool(report_of(manifest, trials).warnings) == (
        "the generator" in start or "another" in start or "baseline" in start
    )


def test_losses_that_prove_nothing_still_stop_a_pass():
    manifest, trials = experiment(GOOD)
    trials = altered(trials, "k", lambda it: it.block == 0, 2, outcome=ReplyOutcome.TIMEOUT)
    assert told(manifest, trials).startswith("Insufficient: open loop at 1/s: the share of")


def test_a_timeout_adds_its_seconds_and_none_of_its_tokens():
    manifest, trials = experiment({"k": (1, 1, 1)}, noise=0)
    trials = altered(trials, "k", everywhere, 6, outcome=ReplyOutcome.TIMEOUT, seconds=3)
    cell = report_of(manifest, trials).cells[0]
    assert cell.comparisons[0].effects["goodput"].estimate == -75
    assert (cell.policies["k"].outcomes["timeout"], cell.policies["k"].latency.p99) == (60, 1)


def test_a_run_on_the_calibration_split_proves_nothing():
    assert told(*experiment(GOOD, split="calibration")) == "Insufficient: every cell is exploratory"


def test_the_ranking_puts_proof_first_and_then_the_surest_gain():
    speeds = {"loss": (0.7, 1), "fair": (1.3, 1.1), "open": (3, 0.95), "best": (1.6, 1.1)}
    ranking = report_of(*experiment(speeds, matrix=MATRIX[:2])).ranking
    assert [it.candidate for it in ranking] == ["best", "fair", "open", "loss"]
    gain = ranking[0].gains[0]
    assert gain.proven and gain.goodput.lower < 60 < gain.goodput.upper + 1


def test_what_is_not_proven_does_not_hide_what_is():
    (decision,) = decide(*experiment({"k": (1.43, 0.94, 1)}))
    assert decision.verdict == "Insufficient"
    assert any("+4" in it and "is proven above +5%" in it for it in decision.reasons)


def test_the_blocks_that_it_asks_for_are_mostly_enough_and_the_first_ten_mostly_not():
    def ranked(seed, looks, speed=1.15):
        settings = {"matrix": MATRIX[:1], "noise": 0.12, "seed": seed, "looks": [looks]}
        return report_of(*experiment({"k": (speed,)}, **settings)).ranking[0]

    asked = [it.more_blocks for seed in range(12) if (it := ranked(seed, 10)).more_blocks]
    assert len(asked) >= 6
    enough = 10 + sorted(asked)[len(asked) // 2]
    assert sum(ranked(seed, enough).verdict == "Pass" for seed in range(20, 26)) >= 4
    assert ranked(0, 10, speed=0.92).more_blocks is None
