"""One pod of each hardware class proves the bundle before any pod of that class speculates."""

from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import Facts, check
from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.receipts import Receipt, receipt_key
from specrelease_api.status import Revision
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan
from specrelease_operator.world import Pod


def certify(plan: Plan) -> None:
    for revision in plan.sealed_revisions:
        wanted = revision.name == plan.current.name or plan.is_stable(revision)
        if wanted and not revision.faults and not plan.latch_of(revision):
            for pod in _one_pod_of_each_uncertified_class(plan, revision):
                _certify_on(plan, revision, pod)


def passing_receipts(plan: Plan, revision: Revision) -> dict[str, Receipt]:
    """By hardware class. Failed ones are kept as evidence, and count for nothing."""
    sealed = plan.seals[revision.name]
    key = receipt_key(sealed)
    return {
        receipt.hardware: receipt
        for kept_under, receipt in plan.receipts
        if kept_under == key and _passes(sealed, receipt)
    }


def _passes(sealed: Bundle, receipt: Receipt) -> bool:
    return not _correctness_failure(receipt) and not check(sealed, Facts(receipt=receipt))


def _one_pod_of_each_uncertified_class(plan: Plan, revision: Revision) -> list[Pod]:
    certified = passing_receipts(plan, revision)
    oldest: dict[str, Pod] = {}
    for pod in sorted(plan.world.pods_of(revision.name), key=lambda p: (p.created_at, p.name)):
        hardware = pod.report.hardware if pod.report else None
        if hardware and hardware not in certified and not pod.stopping:
            oldest.setdefault(hardware, pod)
    return list(oldest.values())


def _certify_on(plan: Plan, revision: Revision, pod: Pod) -> None:
    receipt = pod.report.receipt if pod.report else None
    if receipt is None:
        plan.certifying_pods.add(pod.name)
        return
    sealed = plan.seals[revision.name]
    if (kept := (receipt_key(sealed), receipt)) not in plan.receipts:
        plan.receipts.append(kept)

    if failure := _correctness_failure(receipt):
        set_latch(plan, revision, Rung.PRIOR_RELEASE, failure.replace(pod=pod.name))
    elif not (faults := check(sealed, Facts(receipt=receipt))):
        message = f"Revision {revision.name} is certified on {receipt.hardware}"
        plan.notices.append(Notice("Certified", message))
    elif revision.succession is None:
        plan.amend(revision, faults=faults)
    else:
        # It serves, so only this class is held back. The pod keeps its receipt while asked.
        plan.certifying_pods.add(pod.name)
        message = f"pods on {receipt.hardware} stay target-only: {faults[0].message}"
        plan.obstacles.append(Obstacle(faults[0].reason, message, stalls=True))


def _correctness_failure(receipt: Receipt) -> Cause | None:
    report = receipt.correctness
    if report.requests and not report.failures:
        return None
    return Cause(
        trigger=Trigger.CORRECTNESS,
        reason_code="CertificationFailed",
        message=f"speculation changed the output of {report.failures} of {report.requests} "
        f"requests on {receipt.hardware}",
        observed_value=report.failures,
        threshold=0,
    )
