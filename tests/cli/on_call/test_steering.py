import pytest

from specrelease_api.names import ROLLBACK
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.steering import BY_VERB, rollback_to
from tests.operator.stand_in import ONE_STAGE, bundle


def give(cluster, order):
    before = cluster.snapshot()
    cluster.annotations |= order.patch(before)["metadata"]["annotations"]
    return before


def test_an_earlier_command_is_not_taken_for_the_answer(serving):
    order = rollback_to("target-only")
    serving.annotate(rollback="TARGET_ONLY")
    before = give(serving, order)
    assert order.answer(before, serving.snapshot()) is None
    serving.step()
    with pytest.raises(CliError, match="nothing changes"):
        order.answer(before, serving.snapshot())


def test_a_command_that_was_recorded_and_not_removed_is_the_answer(serving):
    order, serving.removes_annotations = rollback_to("unloaded"), False
    serving.annotate(rollback="UNLOADED")
    assert "goes down to UNLOADED" in order.answer(give(serving, order), serving.snapshot())


def test_a_rollback_that_waits_for_the_operator_is_never_weakened(serving):
    serving.annotations[ROLLBACK] = "true"
    give(serving, rollback_to("draining"))
    assert serving.annotations[ROLLBACK] == "true"


def test_a_rollback_is_done_only_once_every_pod_has_confirmed(serving):
    order = rollback_to(None)
    serving.deaf_pods |= serving.pods.keys()
    give(serving, order)
    serving.settle()
    assert not order.is_done(serving.snapshot(), serving.snapshot())
    assert not order.has_effect(serving.snapshot())
    serving.deaf_pods.clear()
    serving.settle()
    assert order.is_done(serving.snapshot(), serving.snapshot())
    assert order.has_effect(serving.snapshot())


def test_a_refusal_is_an_error(serving):
    before = give(serving, BY_VERB["retry"])
    serving.step()
    with pytest.raises(CliError, match="refused: it is promoted and not latched"):
        BY_VERB["retry"].answer(before, serving.snapshot())


@pytest.mark.parametrize("ending", ["RolledBack", "attempt 3"])
def test_a_wait_ends_when_the_attempt_does(canary, ending):
    answered = canary.snapshot()
    assert not BY_VERB["promote"].is_done(answered, answered)
    canary.measure(10, gain=-0.5) if ending == "RolledBack" else canary.apply(bundle(3))
    with pytest.raises(CliError, match=ending):
        BY_VERB["promote"].is_done(answered, canary.snapshot())


def test_a_rollback_says_when_the_stable_revision_goes_on_speculating(canary):
    order = rollback_to("target-only")
    before = give(canary, order)
    canary.step()
    assert "kubectl specrelease stop chat -n team" in order.answer(before, canary.snapshot())


@pytest.mark.parametrize(
    "spec", [{"canary": ONE_STAGE | {"paused": True}}, {"maxState": "TARGET_ONLY"}]
)
def test_a_wait_that_a_setting_holds_up_names_it(canary, spec):
    canary.annotate(rollback="target-only")
    canary.apply(**spec)
    canary.annotate(retry=2)
    with pytest.raises(CliError, match=f"waits for .*{next(iter(spec))}"):
        BY_VERB["retry"].is_done(canary.snapshot(), canary.snapshot())
