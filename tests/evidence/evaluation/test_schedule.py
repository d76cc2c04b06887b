from collections import Counter

import pytest
from pydantic import ValidationError

from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation.design import Design, EvaluationError
from specrelease_evidence.evaluation.experiment import Contender, freeze
from specrelease_evidence.evaluation.schedule import Schedule
from specrelease_evidence.workloads import Prompt

CLOSED = [{"process": "closed", "concurrency": 1}]
TALKS = [
    Prompt(str(talk), "ab"[talk % 2], f"{talk} turn {turn}")
    for talk in range(200)
    for turn in (1, 2, 3)
]


def blocks(prompts=BUILT_IN, trace=(), rate=None, design=None, **cross):
    design = Design(matrix=[{"arrivals": CLOSED} | cross], **design or {})
    return Schedule(design, prompts, trace).blocks(design.cells()[0], rate)


def requests(*arguments, **cross):
    return [request for block in blocks(*arguments, **cross) for request in block.requests]


def test_no_conversation_is_in_both_splits_or_in_two_blocks():
    design = Design(matrix=[{"arrivals": CLOSED}], requests_per_block=10, exploratory_blocks=40)
    schedule, (cell,) = Schedule(design, TALKS, ()), design.cells()
    every = [schedule.rehearsal("", cell.traffic, 500, 1), *schedule.blocks(cell, None)]
    names = Counter(name for it in every for name in {r.prompt.conversation for r in it.requests})
    assert (len(schedule.calibration), len(names), max(names.values())) == (40, 200, 1)


def test_the_experiment_id_follows_everything_that_was_fixed():
    def id_of(prompts=TALKS, trace=range(100), fingerprint="a", **settings):
        design = Design(matrix=[{"arrivals": [{"process": "trace"}]}], **settings)
        policies = [Contender(name="p", model="m", fingerprint=fingerprint)]
        return freeze(Schedule(design, prompts, trace), policies, "token", [None])[0].id

    reworded = [Prompt(it.conversation, it.segment, f"{it.content}!") for it in TALKS]
    others = [
        id_of(reworded),
        id_of(trace=range(0, 200, 2)),
        id_of(fingerprint="b"),
        id_of(seed=1),
        id_of(margins={"minGainPercent": 0}),
    ]
    assert id_of() == id_of(sorted(TALKS, key=lambda it: it.conversation))
    assert len({id_of(), *others}) == 6


def test_a_stored_experiment_keeps_its_id():
    schedule = Schedule(Design(matrix=[{"arrivals": CLOSED}]), BUILT_IN, ())
    manifest, _ = freeze(schedule, [Contender(name="p", model="m")], "token", [None])
    assert manifest.id.startswith("sha256:b992fb7d9bc831cd28a0")


def test_lengths_choose_the_prompts_and_cap_the_output():
    short, long = requests(lengths=["short/long"]), requests(lengths=["long/short"])
    assert max(len(it.prompt.text) for it in short) < min(len(it.prompt.text) for it in long)
    assert [{it.body["max_tokens"] for it in side} for side in (short, long)] == [{256}, {32}]


def test_a_segment_is_alone_and_drift_takes_the_segments_in_turn():
    assert {it.prompt.segment for it in requests(segments=["code"])} == {"code"}
    for block in blocks(segments=["drift"]):
        segments = [it.prompt.segment for it in block.requests]
        assert segments == sorted(segments) and len(set(segments)) > 1


def test_a_cells_sampling_replaces_the_records_and_leaves_its_other_options():
    own = {"temperature": 1.5, "top_k": 4, "max_tokens": 7, "seed": 11}
    prompts = [Prompt(name, "s", name, own) for name in "ab"]
    assert requests(prompts)[0].body.items() >= own.items()
    body = requests(prompts, sampling=[{"temperature": 0.5, "topP": 0.9}])[0].body
    assert [body.get(key) for key in (*own, "top_p")] == [0.5, None, 7, 11, 0.9]


def test_each_state_shapes_its_requests():
    openings = [it.body["messages"][0]["content"][:8] for it in requests()]
    assert len(set(openings)) == len(openings)
    assert all(
        it.body["messages"] == list(it.prompt.content) for it in requests(states=["recorded"])
    )
    assert {it.body["priority"] for it in requests(states=["preempt"])} == {0, 1, 2}
    mixed = requests(states=["adapter-mix"], design={"adapters": ["x", "y"]})
    assert {it.body["model"] for it in mixed} == {"x", "y"}


def test_blocks_take_separate_windows_of_a_trace_at_the_rate_asked_for():
    trace = [n * n / 590 for n in range(60)]
    found = blocks(trace=trace, rate=20, arrivals=[{"process": "trace", "rate": 20}])
    spans = [(trace[at + 11] - trace[at]) / 2 for at in range(0, 60, 12)]
    assert sorted(block.offsets[-1] for block in found) == pytest.approx(spans, abs=1e-5)


@pytest.mark.parametrize(
    ("cross", "cause"),
    [
        ({"segments": ["poetry"]}, "its segments are chat, code"),
        ({"arrivals": [{"process": "trace"}]}, "give a --trace"),
        ({"arrivals": [{"process": "open"}]}, "take a rate or a load"),
        ({"arrivals": CLOSED * 2}, "this cell twice"),
        ({"states": ["adapter-mix"]}, "needs adapters"),
        ({"role": "gain", "design": {"looks": [10]}}, "quantile needs 200 requests"),
        ({"segments": ["a"] * 1000, "states": ["cold"] * 1000}, "more than 256 cells"),
    ],
)
def test_a_design_that_cannot_run_or_cannot_pass_is_refused(cross, cause):
    with pytest.raises((EvaluationError, ValidationError), match=cause):
        blocks(**cross)
