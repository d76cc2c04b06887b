"""What each party cannot do, against the API server's own RBAC and admission."""

import json
from dataclasses import replace

import pytest

from hack.support.kubectl import StepFailed, wait_for
from specrelease_api.names import API_VERSION, APPLIED_BY, APPROVE, ROLLBACK, SIGNED
from tests.end_to_end.test_operator import NAME, SYSTEM, release

pytestmark = pytest.mark.cluster

SECRET = {"spec": {"volumes": [{"name": "it", "secret": {"secretName": "it"}}]}}
OWNER = {"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "0"}
ROLES = {
    "viewer": "view",
    "steerer": "specrelease-steer",
    "writer": "specrelease-edit",
    "editor": "edit",
    "approver": "specrelease-approve",
}

STEERERS = ["steerer", "writer", "editor", "approver"]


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
    wait_for("the others", lambda: not allows("editor", *noting({APPLIED_BY: "ann"})), 60)
    return allows


def patch(changes):
    return "patch", "specrel", NAME, "--dry-run=server", "--type=merge", "-p", json.dumps(changes)


def noting(annotations, **spec):
    return patch({"metadata": {"annotations": annotations}, "spec": spec})


def hold(name, kind="Hold", **spec):
    head = {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}}
    return json.dumps(head | {"spec": {"type": "Stop", "release": "other"} | spec})


@pytest.mark.parametrize(
    ("words", "allowed"),
    [
        (("get", "latches,disableevents,logentries,holds,pods,controllerrevisions"), ROLES),
        (noting({ROLLBACK: "true"}), STEERERS),
        (
            patch({"spec": {"maxState": "UNLOADED", "canary": {"paused": True}}}),
            STEERERS,
        ),
        (patch({"spec": {"template": SECRET}}), ["editor"]),
        (patch({"spec": {"bundle": {"runtime": {"image": "other"}}}}), ["editor"]),
        (patch({"spec": {"canary": {"gate": {"alpha": 0.1}}}}), ["editor"]),
        (patch({"metadata": {"ownerReferences": [OWNER]}}), ["editor"]),
        (("create", "--dry-run=server", "-f", "-"), ["editor"]),
        (("delete", "specrel", NAME, "--dry-run=server"), ["writer", "editor"]),
        (("get", "secrets"), ["editor"]),
        (noting({ROLLBACK: "true", SIGNED: "rollback=true steerer"}), ["steerer"]),
        (noting({SIGNED: "steerer"}), []),
        (noting({APPLIED_BY: "writer"}), ["writer"]),
        (noting({APPROVE: "1", SIGNED: "approve=1 approver"}), ["approver"]),
        (noting({APPROVE: "1", SIGNED: "approve=1 editor"}), []),
        (noting({APPROVE: "1"}), []),
    ],
)
def test_only_these_may(tries, words, allowed):
    assert [user for user in ROLES if tries(user, *words, stdin=release("other"))] == list(allowed)


def test_a_name_left_on_a_release_stands_for_no_other_edit_and_blocks_no_steering(tries, kubectl):
    kubectl("annotate", "specrel", NAME, f"{APPLIED_BY}=writer", "--as=writer")
    edit = {"canary": {"gate": {"alpha": 0.1}}}
    assert not tries("editor", *noting({}, **edit))
    assert all(tries("editor", *noting({APPLIED_BY: it}, **edit)) for it in ("editor", None))
    assert tries("editor", *noting({ROLLBACK: "true"}, replicas=3, maxState="UNLOADED"))
    kubectl("annotate", "specrel", NAME, f"{APPLIED_BY}-")


def test_no_approval_comes_with_an_edit_even_from_someone_who_may_do_both(tries, kubectl):
    kubectl("create", "rolebinding", "admin", "--clusterrole=admin", "--user=admin")
    approval = {APPROVE: "1", SIGNED: "approve=1 admin"}
    wait_for("the role", lambda: tries("admin", *noting(approval)), 60)
    assert not tries("admin", *noting(approval, bundle={"runtime": {"image": "other"}}))


def test_who_may_make_and_lift_each_hold(tries, kubectl):
    def who(*words, stdin=None):
        return [user for user in ROLES if tries(user, *words, "--dry-run=server", stdin=stdin)]

    def changing(name, **spec):
        return who("patch", "hold", name, "--type=merge", "-p", json.dumps({"spec": spec}))

    make, both = ("create", "-f", "-"), ["steerer", "approver"]
    assert who(*make, stdin=hold("a")) == both
    assert who(*make, stdin=hold("a", "ClusterHold")) == []
    assert who(*make, stdin=hold("a", by="steerer")) == ["steerer"]
    stored = hold("stop", by="steerer"), hold("ask", type="Approval"), hold("over", lifted={})
    kubectl(*make, stdin="\n".join(stored))
    assert who("delete", "hold", "stop") == changing("stop", lifted={}) == both
    assert changing("stop", lifted={"by": "approver"}) == ["approver"]
    assert changing("stop", reason="another") == ["steerer"]
    assert changing("over", lifted=None) == []
    assert who("delete", "hold", "ask") == changing("ask", lifted={}) == ["approver"]


def test_a_hold_that_asks_for_approval_does_not_keep_its_namespace_from_going(tries, kubectl):
    kubectl("create", "namespace", "going")
    replace(kubectl, namespace="going")("create", "-f", "-", stdin=hold("ask", type="Approval"))
    kubectl("delete", "namespace", "going", "--timeout=300s")


def test_a_log_entry_cannot_be_edited_even_by_an_administrator(tries, kubectl):
    entry, *_ = wait_for("an entry", lambda: kubectl.parts("logentries", NAME))
    change = "--type=merge", "-p", json.dumps({"spec": {"by": "ann"}})
    with pytest.raises(StepFailed, match="cannot be changed"):
        kubectl("patch", "logentry", entry["metadata"]["name"], *change)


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
        ("create logentries", "default"),
        ("delete logentries", "default"),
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
        ("patch logentries", "default"),
        ("create holds", "default"),
        ("patch holds", "default"),
        ("delete holds", "default"),
        ("approve specrel", "default"),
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
    assert len(crds) == 6
    for notes in (it["metadata"]["annotations"] for it in crds):
        assert notes["argocd.argoproj.io/sync-options"] == "Prune=false,Delete=false"
        assert notes["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
