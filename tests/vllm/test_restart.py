"""The example on real vLLM, which gives a version that the shim does not know."""

import json

import pytest
import requests

from hack.support.kubectl import wait_for
from hack.support.streams import Streams
from hack.support.vllm import customise, example
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, ROLLBACK, SPECULATIVE_LABEL

pytestmark = [pytest.mark.cluster, pytest.mark.model, pytest.mark.timeout(1800)]

NEWER = """import sys, types
sys.modules["vllm._version"] = types.SimpleNamespace(
    __version__="0.99.0", __version_tuple__=(0, 99, 0)
)"""
BODY = {
    "model": "chat",
    "prompt": "one two three " * 3,
    "max_tokens": 24,
    "temperature": 0,
    "stream_options": {"include_usage": True},
}


def kinds(kubectl):
    labels = (pod["metadata"]["labels"] for pod in kubectl.parts("pods", "chat"))
    return sorted(it[SPECULATIVE_LABEL] for it in labels if SPECULATIVE_LABEL in it)


def test_it_falls_back_to_replacing_pods_and_loses_no_stream(kubectl, sandbox):
    release = example()
    release["spec"]["canary"]["gate"]["looks"] = [640]  # So that no timing decides anything.
    customise(kubectl, release, NEWER)
    kubectl("apply", "-f", "-", stdin=json.dumps(release))
    status = kubectl.follow("chat", lambda it: it.stage, seconds=900)
    limited = next(it.message for it in status.conditions if it.type == "Limited")
    assert "not switched live" in limited and limited.endswith("not 0.99.0")
    wait_for("a pod of each kind", lambda: kinds(kubectl) == ["false", "true"])
    url = sandbox.url("chat")
    wait_for("the proxy", lambda: requests.get(f"{url}/health", timeout=60).ok)

    with Streams(url, [BODY], clients=1, pause=1) as streams:
        kubectl("annotate", "specrel", "chat", f"{PROMOTE}={status.attempt}")
        wait_for("only a pod that speculates", lambda: kinds(kubectl) == ["true"])
        metrics = requests.get(f"{url}/metrics", timeout=60).text
        assert "vllm:spec_decode_num_accepted_tokens_total" in metrics
        assert 'specrelease_draft_tokens_total{result="accepted"} 0.0' not in metrics

        kubectl("annotate", "specrel", "chat", f"{ROLLBACK}=UNLOADED")
        status = kubectl.follow("chat", lambda it: it.state is Rung.UNLOADED)
    events = kubectl.disable_events("chat", status.release_id)
    assert [it.state_after for it in events] == list(Rung)[1:5]
    assert kinds(kubectl) == ["false"]
    assert streams.ended and streams.failures == []
