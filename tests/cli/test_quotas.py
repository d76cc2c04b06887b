import pytest

from specrelease_cli.quotas import excesses, needs_of_objects, needs_of_pod


def container(cpu, **more):
    return {"resources": {"requests": {"cpu": cpu}}} | more


@pytest.mark.parametrize(
    ("init", "cpus"),
    [
        ([container("1")], 3),
        ([container("4")], 8),
        ([container("1", restartPolicy="Always"), container("1")], 5),
        ([container("1", restartPolicy="Always"), container("4")], 10),
    ],
)
def test_a_pod_takes_the_most_that_runs_at_once(init, cpus):
    pod = {"spec": {"containers": [container("1"), container("500m"), {}], "initContainers": init}}
    assert needs_of_pod(pod, 2)["requests.cpu"] == cpus


@pytest.mark.parametrize(
    ("hard", "words"),
    [
        ({"cpu": "3", "pods": "3", "services": "2"}, ""),
        ({"cpu": "1500m"}, "2 pods take 2 of cpu, and it allows 1500m (raise it, or lower spec"),
        ({"count/pods": "2"}, "in a canary 3 pods take 3 of count/pods"),
        ({"services": "1"}, "objects take 2 of services, and it allows 1 (raise it)"),
        ({"count/deployments.apps": "0"}, "objects take 1 of count/deployments.apps"),
    ],
)
def test_pods_and_objects_are_summed_against_a_quota(hard, words):
    pod = {"spec": {"containers": [container("1")]}}
    objects = needs_of_objects({"kind": it} for it in ("Service", "Service", "Deployment"))
    found = list(
        excesses({"spec": {"hard": hard}}, objects + needs_of_pod(pod, 2), needs_of_pod(pod, 1))
    )
    assert [words in it.words for it in found] == [True] * bool(words)
    assert all(it.only_in_canary == ("canary" in words) for it in found)
