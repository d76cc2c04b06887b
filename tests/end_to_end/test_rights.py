"""What each party cannot do, against the API server's own RBAC and admission."""

import json
from dataclasses import replace

import pytest

from hack.support.kubectl import StepFailed, wait_for
from specrelease_api.names import ROLLBACK
from tests.end_to_end.test_operator import NAME, SYSTEM, release

pytestmark = pytest.mark.cluster

SECRET = {"spec": {"volumes": [{"name": "it", "secret": {"secretName": "it"}}]}}
OWNER = {"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "0"}
ROLES = {
    "viewer": "view",
    "steerer": "specrelease-steer",
    "writer": "specrelease-edit",
    "editor": "edit",
}


@pytest.fixture(scope="module")
def tries(kubectl):
    """Whether the API server would let that user do it."""

    def allows(user, *words, stdin=None):
        try:
            kubectl(*words, f"--as={user}", stdin=stdin)
        except StepFailed as error:
            assert "forbidden" in str(error).lower(), error
            return False
        return True

    kubectl("apply", "-f", "-", stdin=release(replicas=0))
    for user, role in ROLES.items():
        kubectl("create", "rolebinding", user, f"--clusterrole={role}", f"--user={user}")
        wait_for("the role", lambda user=user: allows(user, "get", "specrel"), 60)
    wait_for("the policy", lambda: not allows("steerer", *patch({"spec": {"replicas": 9}})), 60)
    return allows


def patch(changes):
    return "patch", "specrel", NAME, "--dry-run=server", "--type=merge", "-p", json.dumps(changes)


@pytest.mark.parametrize(
    ("words", "allowed"),
    [
        (("get", "latches,disableevents,pods,controllerrevisions"), ROLES),
        (patch({"metadata": {"annotations": {ROLLBACK: "true"}}}), ["steerer", "writer", "editor"]),
        (
            patch({"spec": {"maxState": "UNLOADED", "canary": {"paused": True}}}),
            ["steerer", "writer", "editor"],
        ),
        (patch({"spec": {"template": SECRET}}), ["editor"]),
        (patch({"spec": {"bundle": {"runtime": {"image": "other"}}}}), ["editor"]),
        (patch({"spec": {"canary": {"gate": {"alpha": 0.1}}}}), ["editor"]),
        (patch({"metadata": {"ownerReferences": [OWNER]}}), ["editor"]),
        (("create", "--dry-run=server", "-f", "-"), ["editor"]),
        (("delete", "specrel", NAME, "--dry-run=server"), ["writer", "editor"]),
        (("get", "secrets"), ["editor"]),
    ],
)
def test_only_these_may(tries, words, allowed):
    assert [user for user in ROLES if tries(user, *words, stdin=release("other"))] == list(allowed)


def may(kubectl, user, act, namespace="default"):
    try:
        replace(kubectl, namespace=namespace)("auth", "can-i", *act.split(), f"--as={user}")
    except StepFailed:
        return False
    return True


@pytest.mark.parametrize("act", ["get specrel", "patch specrel", "list disableevents"])
def test_a_client_of_the_model_has_no_right_in_the_cluster(tries, kubectl, act):
    assert may(kubectl, "editor", act)
    assert not may(kubectl, "system:serviceaccount:default:default", act)


@pytest.mark.parametrize(
    "act",
    [
        "create pods --subresource=exec",
        "create pods --subresource=proxy",
        "patch deployments",
        "patch configmaps",
    ],
)
def test_a_steerer_cannot_go_around_the_release(tries, kubectl, act):
    assert may(kubectl, "editor", act) and not may(kubectl, "steerer", act)


@pytest.mark.parametrize(
    ("act", "namespace"),
    [
        ("update specrel --subresource=status", "default"),
        ("patch specrel --subresource=status", "default"),
        ("create disableevents", "default"),
        ("delete disableevents", "default"),
        ("create specrel", "kube-public"),
        ("get secrets", SYSTEM),
    ],
)
def test_a_writer_cannot_forge_the_record_or_leave_the_namespace(tries, kubectl, act, namespace):
    assert may(kubectl, "writer", "create specrel")
    assert not any(may(kubectl, user, act, namespace) for user in ("writer", "editor"))


@pytest.mark.parametrize(
    ("act", "namespace"),
    [
        ("get secrets", "default"),
        ("list secrets", SYSTEM),
        ("get secret/other", SYSTEM),
        ("create pods", "default"),
        ("delete pods", "default"),
        ("create pods --subresource=exec", "default"),
        ("get pods --subresource=log", "default"),
        ("update disableevents", "default"),
        ("patch disableevents", "default"),
        ("create specrel", "default"),
        ("delete specrel", "default"),
        ("create rolebindings", "default"),
    ],
)
def test_the_operator_has_no_right_to(kubectl, act, namespace):
    operator = f"system:serviceaccount:{SYSTEM}:specrelease"
    assert may(kubectl, operator, "list pods", namespace)
    assert not may(kubectl, operator, act, namespace)


def test_no_tool_that_prunes_the_chart_takes_the_crds(kubectl):
    crds = [it for it in kubectl.get("crds")["items"] if it["spec"]["group"] == "specrelease.io"]
    assert len(crds) == 3
    for notes in (it["metadata"]["annotations"] for it in crds):
        assert notes["argocd.argoproj.io/sync-options"] == "Prune=false,Delete=false"
        assert notes["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
