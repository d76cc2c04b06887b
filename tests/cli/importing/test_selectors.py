"""The new pods lack the labels that led traffic to the old ones. Nothing may rest on those."""

import pytest

from tests.cli.importing.sources import GROUPS, SERVICE, deployment, group, imported, run

PLAIN = {"args": ["org/m"]}
BY_APP = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["llm"]}]}
BY_TEAM = {"matchExpressions": [{"key": "team", "operator": "Exists"}]}
OURS = {"matchLabels": {"specrelease.io/release": "llm", "app.kubernetes.io/component": "runtime"}}
PREFILL = deployment({"image": "other"}) | {"metadata": {"name": "prefill"}}


def pool(*ports):
    spec = {"selector": {"matchLabels": {"app": "llm"}}}
    head = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool"}
    ports = {"targetPorts": [{"number": it} for it in ports]}
    return head | {"metadata": {"name": "p"}, "spec": spec | ports}


def policy(selector):
    return {"kind": "NetworkPolicy", "metadata": {"name": "n"}, "spec": {"podSelector": selector}}


@pytest.mark.parametrize(
    ("others", "named"),
    [
        ([SERVICE, policy(BY_APP)], "NetworkPolicy n"),
        ([SERVICE, PREFILL], "the pods of Deployment prefill: Service llm"),
        ([pool(8000), PREFILL], "the pods of Deployment prefill: InferencePool p"),
        ([pool(8000, 8001)], "[8001] of InferencePool p"),
    ],
)
def test_what_would_stop_selecting_pods_is_named(others, named):
    result = run(deployment(PLAIN), *others)
    assert (result.exit_code, result.stdout) == (1, "") and named in result.stderr


@pytest.mark.parametrize("selector", [{}, BY_TEAM])
def test_what_goes_on_selecting_the_pods_is_no_loss_and_their_only_budget(selector):
    budget = {"kind": "PodDisruptionBudget", "spec": {"selector": selector}}
    spec = imported(deployment(PLAIN), SERVICE, policy(selector), budget)
    assert spec["disruptionBudget"] == {"enabled": False}


@pytest.mark.parametrize(
    ("theirs", "becomes"),
    [(BY_APP, OURS), ({"matchLabels": {"app": "llm"}}, OURS), (BY_TEAM, BY_TEAM)],
)
def test_pods_that_were_kept_apart_still_are(theirs, becomes):
    def rules(selector):
        term = {"topologyKey": "zone", "labelSelector": selector}
        apart = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
        spread = term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        return {"affinity": {"podAntiAffinity": apart}, "topologySpreadConstraints": [spread]}

    spec = imported(deployment(PLAIN, rules(theirs)), SERVICE)
    assert rules(becomes).items() <= spec["template"]["spec"].items()


def test_annotations_that_stay_behind_are_named():
    notes = {"reloader.stakater.com/auto": "true", "deployment.kubernetes.io/revision": "3"}
    result = run(deployment(PLAIN) | {"metadata": {"name": "llm", "annotations": notes}})
    assert "the annotations reloader.stakater.com/auto: " in result.stderr
    theirs = group(*GROUPS["vllm"])
    worker = theirs["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    worker["metadata"]["annotations"] = {"k8s.v1.cni.cncf.io/networks": "rdma"}
    result = run(theirs)
    assert result.exit_code == 1 and "workers' annotations k8s.v1.cni" in result.stderr


@pytest.mark.parametrize(("port", "code", "words"), [(9000, 1, "serve on 8000"), (8000, 0, "8001")])
def test_a_policy_that_would_shut_out_clients_or_the_operator_is_named(port, code, words):
    admitting = policy({})
    admitting["spec"]["ingress"] = [{"ports": [{"port": port}]}]
    result = run(deployment({"args": ["org/m", "--port", str(port)]}), admitting)
    assert result.exit_code == code and words in result.stderr
