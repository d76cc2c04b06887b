"""Disables that pods carried out by themselves: record each, and spread those of correctness."""

from datetime import UTC, datetime

from specrelease_api.control import LocalDisable
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.status import Revision
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Plan


def take_local_disables(plan: Plan) -> None:
    for name in [revision.name for revision in plan.sealed_revisions]:
        for pod in plan.world.pods_of(name):
            for disable in pod.report.disables if pod.report else ():
                _take(plan, plan.revisions[name], pod.name, disable)


def _take(plan: Plan, revision: Revision, pod: str, disable: LocalDisable) -> None:
    cause = disable.cause.replace(pod=pod)
    if cause.trigger is Trigger.CORRECTNESS:
        set_latch(plan, revision, Rung.PRIOR_RELEASE, cause)
        latch = plan.latch_of(revision)
        if latch and (latch.cause.pod, latch.cause.reason_code) == (pod, cause.reason_code):
            return  # The descent's own events carry this cause.
    plan.disable_events.append(
        DisableEventSpec(
            **dict(cause),
            release_id=revision.release_id or "",
            revision=revision.name,
            attempt=plan.attempt,
            scope=Scope.POD if disable.scope is Scope.RELEASE else disable.scope,
            failure_epoch=disable.failure_epoch,
            state_before=disable.state_before,
            state_after=disable.state_after,
            time=datetime.fromtimestamp(disable.time, UTC),
        )
    )
