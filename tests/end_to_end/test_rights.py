"""What each party cannot do, against the API server's own RBAC and admission."""

import json

import pytest

from demo.kubectl import DemoFailed, wait_for
from specrelease_api.names import ROLLBACK
from tests.end_to_end.test_operator import NAME, release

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
        except DemoFailed as error:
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


def test_no_tool_that_prunes_the_chart_takes_the_crds(kubectl):
    crds = [it for it in kubectl.get("crds")["items"] if it["spec"]["group"] == "specrelease.io"]
    assert len(crds) == 3
    for notes in (it["metadata"]["annotations"] for it in crds):
        assert notes["argocd.argoproj.io/sync-options"] == "Prune=false,Delete=false"
        assert notes["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
