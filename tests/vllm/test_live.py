"""The example on real vLLM, whose one pod is certified, measured and rolled back as it serves."""

import json

import pytest
import requests

from hack.support.kubectl import wait_for
from hack.support.traffic import Traffic
from hack.support.vllm import example
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK

pytestmark = [pytest.mark.cluster, pytest.mark.model, pytest.mark.timeout(1800)]


def test_it_goes_from_its_seal_down_the_ladder_and_back_in_one_process(kubectl, sandbox):
    release = example()
    release["spec"]["canary"]["gate"]["looks"] = [640]  # So that no timing decides anything.
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    status = kubectl.follow("chat", lambda it: it.stage, seconds=900)
    assert "is switched live" in next(
        it.message for it in status.conditions if it.type == "Limited"
    )
    traffic = Traffic(sandbox.url("chat"), "chat", temperature=0)
    wait_for("the proxy", lambda: requests.get(f"{traffic.url}/health", timeout=60).ok)
    traffic.start_clients(2)
    try:
        status = kubectl.follow("chat", lambda it: it.progress.stages[-1].pairs)
        assert 0 < status.progress.stages[-1].exposure <= 90
        kubectl("annotate", "specrel", "chat", f"{PROMOTE}={status.attempt}")
        kubectl.follow("chat", lambda it: it.holds("Promoted") and it.state is Rung.ENABLED)
        traffic.open_streams(1, 200)
        kubectl("annotate", "specrel", "chat", f"{ROLLBACK}=UNLOADED")
        status = kubectl.follow("chat", lambda it: it.state is Rung.UNLOADED)
    finally:
        traffic.finish()
    events = kubectl.disable_events("chat", status.release_id)
    assert [it.state_after for it in events] == list(LADDER[1:5])
    assert events[-1].last_speculative_round_time <= events[1].time
    plain = {ask: traffic.ask(ask).text for ask in {it.ask for it in traffic.streams}}
    assert [it for it in traffic.streams if it.error or it.text != plain[it.ask]] == []

    kubectl("annotate", "specrel", "chat", f"{RETRY}={status.attempt}")
    kubectl.follow("chat", lambda it: it.state is Rung.ENABLED)
    logs = list(sandbox.logs.glob("pods/default_chat-*_agent.log"))
    (pod,) = kubectl.parts("pods", "chat")
    assert len(logs) == 1 and not any(
        it["restartCount"] for it in pod["status"]["containerStatuses"]
    )
    assert not [it for it in sandbox.logs.rglob("*.log") if b"east pump" in it.read_bytes()]


def test_a_draft_model_is_freed_in_an_idle_pod_and_a_retry_replaces_that(kubectl):
    def pods():
        return {it["metadata"]["name"] for it in kubectl.parts("pods", "drafted")}

    release = example()
    release["metadata"]["name"], bundle = "drafted", release["spec"]["bundle"]
    bundle["proposer"] = {"method": "draft", "model": bundle["target"]["model"], "maxDepth": 2}
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    status = kubectl.follow("drafted", lambda it: it.stage, seconds=900)
    assert not any("replaces pods" in it.message for it in status.conditions)
    kubectl("annotate", "specrel", "drafted", f"{PROMOTE}={status.attempt}")
    kubectl.follow("drafted", lambda it: it.holds("Promoted") and it.state is Rung.ENABLED)
    before = pods()

    kubectl("annotate", "specrel", "drafted", f"{ROLLBACK}=UNLOADED")
    status = kubectl.follow("drafted", lambda it: it.state is Rung.UNLOADED)
    assert pods() == before

    kubectl("annotate", "specrel", "drafted", f"{RETRY}={status.attempt}")
    wait_for("a new pod alone", lambda: not pods() & before, 900)
    status = kubectl.follow("drafted", lambda it: it.state is Rung.ENABLED)
    assert len(pods()) == 1 and status.revisions[0].restarted_at
