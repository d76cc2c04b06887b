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
