"""The demo's steps, in order, on one cluster. Each step also checks itself."""

import pytest

from hack.demo.story import NAME, Story
from hack.support.cluster import checked_sandbox
from specrelease_api.ladder import Rung, steps_down

pytestmark = [pytest.mark.alone, pytest.mark.cluster, pytest.mark.model]
# It is slower than K=0 and than the serving revision, and either may be proven first.
SLOWER = {"GoodputBelowBaseline": 0, "SlowerThanServing": -20}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with checked_sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def kubectl(story):
    return story.kubectl


@pytest.fixture(scope="module")
def story(sandbox):
    story = Story(sandbox, print)
    yield story
    story.traffic.finish()


def test_a_draft_with_another_tokenizer_is_rejected_before_any_weights_load(story):
    status = story.reject_a_mismatched_draft()
    assert "distilgpt2 has another tokenizer" in status.message
    assert ("Compatible", "False", "TokenizerMismatch") in [
        (condition.type, condition.status, condition.reason) for condition in status.conditions
    ]


def test_a_good_bundle_is_promoted_on_measured_evidence(story):
    status = story.promote_on_evidence()
    shadow, small, full = status.progress.stages
    assert shadow.exposure == 0 < small.exposure <= 40
    assert 0 < full.exposure <= 90
    assert full.look.pairs >= 10
    assert full.look.gain.lower > 5
    assert status.holds("Ready")


def test_a_slower_bundle_is_disabled_by_itself(story, kubectl):
    events = story.disable_a_slower_bundle()
    steps = [(event.state_before, event.state_after) for event in events]
    assert steps == steps_down(Rung.ENABLED, Rung.PRIOR_RELEASE)
    assert events[0].observed_value < events[0].threshold == SLOWER[events[0].reason_code]
    status = kubectl.follow(NAME, lambda status: status.stable)
    assert status.stable.state is Rung.ENABLED
    assert 0 < status.progress.stages[-1].weight < 100


def test_an_annotation_walks_the_ladder_under_open_streams(story, kubectl):
    events = story.roll_back_under_open_streams()
    assert {event.reason_code for event in events} == {"ManualRollback"}
    assert events[-2].last_speculative_round_time <= events[1].time
    assert "rollback" not in str(kubectl.get("specrel", NAME)["metadata"]["annotations"].keys())


def test_no_request_failed_and_every_stream_equals_a_run_without_speculation(story):
    story.compare_with_no_speculation()
    assert len({stream.served_by for stream in story.traffic.streams}) == 3


def test_kubernetes_events_tell_the_story(kubectl):
    events = kubectl.get("events", "--field-selector", f"involvedObject.name={NAME}")["items"]
    told = {"Rejected", "Sealed", "Certified", "StagePassed", "Promoted"}
    reasons = {event["reason"] for event in events}
    assert told | {"CommandAccepted", "RolledBack"} <= reasons and reasons & SLOWER.keys()


def test_no_prompt_reaches_a_log_or_a_cluster_object(story, kubectl, sandbox):
    words = "east pump"
    assert any(words in stream.text for stream in story.traffic.streams)
    assert words not in kubectl("get", "specrelease,disableevents,configmaps,events", "-o", "json")
    logs = list(sandbox.logs.rglob("*.log"))
    assert logs and not [log.name for log in logs if words.encode() in log.read_bytes()]
