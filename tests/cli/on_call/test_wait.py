import pytest

from specrelease_api.compatibility import Flaw, SealResult
from specrelease_cli.on_call.wait import ending_of
from tests.cli.on_call.conftest import Watched
from tests.operator.stand_in import bundle


def result(cluster, first=None, promoted=False):
    ending = ending_of(first or cluster.snapshot(), cluster.snapshot(), promoted=promoted)
    return ending and ending[0]


def test_it_succeeds_in_no_pass_before_the_new_revision_serves_alone(serving):
    old, serving.spec["bundle"] = serving.revision, bundle(2)
    for number in range(40):
        if number == 20:
            serving.annotations["specrelease.io/promote"] = "2"
        serving.step()
        if result(serving):
            break
    assert result(serving) == "Serving" and number > 20
    assert not any(pod.serves for pod in serving.pods_of(old))


def test_a_first_bundle_serves_before_it_is_promoted():
    cluster = Watched()
    cluster.apply(bundle())
    assert (result(cluster), result(cluster, promoted=True)) == ("Serving", None)


def test_a_pod_that_crashes_never_passes_and_fails_at_the_deadline(serving):
    serving.spec["bundle"] = bundle(2)
    serving.broken_revisions.add(serving.revision)
    assert serving.settle().holds("Ready") and result(serving) is None
    serving.wait(601)
    assert result(serving) == "PodFailing"


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (lambda it: it.measure(10, gain=-0.5), "GoodputBelowBaseline"),
        (lambda it: it.annotate(rollback="true"), "ManualRollback"),
        (lambda it: it.annotate(rollback="target-only"), "ManualRollback"),
        (lambda it: it.hold("Stop"), "Stopped"),
        (lambda it: it.wait(7 * 3600), "Inconclusive"),
        (lambda it: it.apply(bundle(3)), "Superseded"),
        (lambda it: it.apply(replicas=0), "NoReplicas"),
        (lambda it: it.apply(replicas=3), None),
        (lambda it: it.hold("Freeze"), None),
    ],
)
def test_it_fails_with_the_reason_once_only_a_person_can_help(canary, event, reason):
    first = canary.snapshot()
    event(canary)
    assert result(canary, first) == reason


def test_a_rejection_fails_it(serving):
    serving.seal_answer = SealResult(faults=(Flaw(reason="Misfit", field="target", message="no"),))
    serving.apply(bundle(2))
    assert result(serving) == "Misfit"
