"""What status says when a cluster refuses or starves a release."""

from dataclasses import replace

import pytest

from specrelease_operator.world import SealJob
from tests.operator.stand_in import Cluster, bundle


def change(cluster, **changes):
    name = next(iter(cluster.pods))
    cluster.pods[name] = replace(cluster.pods[name], **changes)
    return name


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        ("Unschedulable: 1 node(s) had untolerated taint {gpu: }", "spec.tolerations"),
        ("Unschedulable: 1 Insufficient memory", "resources in spec.template"),
        ('Unschedulable: persistentvolumeclaim "m" not found', "spec.volumes"),
        ('FailedMount: secret "s" not found', "spec.volumes"),
        ("ImagePullBackOff: 401", "imagePullSecrets"),
        ("CrashLoopBackOff: OOMKilled", "resources in spec.template"),
    ],
)
def test_status_quotes_the_cluster_and_names_the_setting(cluster, words, setting):
    cluster.promote(bundle(1))
    change(cluster, ready=False, unready_since=cluster.now, problem=words)
    message = cluster.settle().message
    assert words in message and setting in message


def test_a_sealing_pod_that_is_refused_stalls_at_once_and_only_until_it_starts(cluster):
    words = "FailedCreate: minimum memory usage per Container is 2Gi, but request is 512Mi"
    cluster.job = SealJob(waiting_since=cluster.now, problem=words)
    message = cluster.apply(bundle(1)).holds("Stalled").message
    assert words in message and "spec.sealing.resources" in message
    cluster.job = SealJob()
    assert not cluster.settle().holds("Stalled")


def test_loading_is_progress_for_as_long_as_the_start_up_probe_allows(cluster):
    cluster.promote(bundle(1))
    change(cluster, ready=False, unready_since=cluster.now, loading_seconds=3600)
    assert not cluster.wait(3600).holds("Stalled")
    assert "startupProbe" in cluster.wait(600).holds("Stalled").message


def test_a_control_port_that_is_blocked_is_named_but_not_one_that_has_only_just_opened(cluster):
    cluster.promote(bundle(1))
    cut = {"unreachable": "nothing answers", "unreachable_seconds": 900}
    name = change(cluster, report=None, listens_since=cluster.now, **cut)
    cluster.deaf_pods.add(name)
    assert "8001" not in cluster.settle().message and not cluster.plan.summary.is_settled
    message = cluster.wait(30).message
    assert f"port 8001 of pod {name}" in message and "NetworkPolicy" in message


def test_an_autoscaler_does_not_see_the_surge():
    cluster = Cluster()
    cluster.promote(bundle(1), replicas=4, canary={"stages": [{"name": "a", "exposure": 5}]})
    assert cluster.apply(bundle(2)).replicas == 4 < len(cluster.pods)


@pytest.mark.parametrize("has_served", [False, True])
def test_a_release_with_no_replicas_is_healthy_as_a_deployment_is(cluster, has_served):
    if has_served:
        cluster.promote(bundle(1))
    status = cluster.apply(bundle(2), replicas=0)
    assert status.holds("Ready").reason == "ScaledToZero"
    assert not (status.holds("Reconciling") or status.holds("Stalled"))
    assert cluster.apply(replicas=1).stage
