"""Against a real API server, since it is what fills in defaults and records who wrote what."""

import json
from pathlib import Path

import pytest

from hack.support.kubectl import Kubectl
from specrelease_api.bundle import Bundle
from specrelease_cli.written import written_spec
from specrelease_sandbox.cluster import Sandbox

pytestmark = pytest.mark.cluster

BUNDLE = {"target": {"model": "/nowhere"}, "proposer": {"method": "ngram"}}
SPEC = {
    "bundle": BUNDLE,
    "canary": {"stages": [{"name": "full", "exposure": 50}], "replay": {}},
    "networkPolicy": {},
    "rollout": {"maxSurge": 2},
}
DEFAULTS = {"replicas": 1, "maxState": "ENABLED", "canary": {"paused": False}}
APPLIES = [("apply",), ("apply", "--server-side")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(None, detach=False)
    kubectl = Kubectl(sandbox.env())
    kubectl("create", "-f", str(Path(__file__).parents[2] / "crds"))
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    yield kubectl
    sandbox.down()


@pytest.fixture
def kubectl(cluster):
    yield cluster
    cluster("delete", "specrel", "chat")


def write(kubectl, verb, spec):
    document = {"apiVersion": "specrelease.io/v1alpha1", "kind": "SpeculativeRelease"}
    document |= {"metadata": {"name": "chat"}, "spec": spec}
    kubectl(*verb, "-f", "-", stdin=json.dumps(document))


def printed(kubectl, pinned=BUNDLE):
    stored = kubectl.get("specrel", "chat", "--show-managed-fields")
    return written_spec(stored, Bundle.model_validate(pinned))


@pytest.mark.parametrize("verb", [*APPLIES, ("create",)])
def test_neither_defaults_nor_an_autoscalers_replicas_are_printed(kubectl, verb):
    write(kubectl, verb, SPEC)
    assert printed(kubectl) == SPEC
    kubectl("scale", "specrel", "chat", "--replicas=7")
    assert printed(kubectl) == SPEC


@pytest.mark.parametrize("verb", APPLIES)
def test_what_the_user_wrote_is_printed_though_it_is_a_default(kubectl, verb):
    write(kubectl, verb, SPEC | DEFAULTS)
    assert printed(kubectl) == SPEC | DEFAULTS
    kubectl.patch("chat", {"maxState": "TARGET_ONLY"})
    assert printed(kubectl)["maxState"] == "TARGET_ONLY"


def test_a_bundle_gains_its_pins_and_nothing_else(kubectl):
    stock = BUNDLE | {"runtime": {"engine": "vllm", "topology": {"tp": 1}}}
    write(kubectl, ("apply",), {"bundle": stock})
    pinned = stock | {
        "runtime": stock["runtime"] | {"image": "it"},
        "controller": {"profile": "sha256:" + "0" * 64},
    }
    assert printed(kubectl, pinned) == {"bundle": pinned}
