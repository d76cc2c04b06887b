"""One pod of each hardware class proves the bundle before any pod of that class speculates.

A bundle that pins its receipt is never certified again: it runs on that receipt, or not at all.
"""

from specrelease_api.bundle import Bundle, abbreviate
from specrelease_api.compatibility import Facts, Fault, check, check_pinned_receipt
from specrelease_api.ladder import Cause, Rung
from specrelease_api.reasons import OperatorReason
from specrelease_api.receipts import Receipt, receipt_key
from specrelease_api.status import Revision
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan
from specrelease_operator.decide.stock.evidence import probe_pods
from specrelease_operator.world import Pod, by_age


def certify(plan: Plan) -> None:
    for revision in plan.sealed_revisions:
        wanted = revision.name == plan.current.name or plan.is_stable(revision)
        if not wanted or revision.faults or plan.latch_of(revision):
            continue
        evidence = plan.seals[revision.name].evidence
        if evidence and evidence.receipt:
            _rely_on_pinned(plan, revision, evidence.receipt)
        elif plan.seals[revision.name].runtime.is_stock:
            if not passing_receipts(plan, revision) and (receipt := probe_pods(plan, revision)):
                _take(plan, revision, receipt, None)
        else:
            for pod in _one_pod_of_each_uncertified_class(plan, revision).values():
                _certify_on(plan, revision, pod)


def passing_receipts(plan: Plan, revision: Revision) -> dict[str, Receipt]:
    """By hardware class. Failed ones are kept as evidence, and count for nothing."""
    sealed = plan.seals[revision.name]
    key = receipt_key(sealed)
    return {
        receipt.hardware: receipt
        for kept_under, receipt in plan.receipts
        if kept_under == key and passes(sealed, receipt)
    }


def passes(sealed: Bundle, receipt: Receipt) -> bool:
    return not _correctness_failure(receipt) and not check(sealed, Facts(receipt=receipt))


def _one_pod_of_each_uncertified_class(plan: Plan, revision: Revision) -> dict[str, Pod]:
    certified = passing_receipts(plan, revision)
    oldest: dict[str, Pod] = {}
    for pod in by_age(plan.world.pods_of(revision.name)):
        hardware = pod.report.hardware if pod.report else None
        if hardware and hardware not in certified and not pod.stopping:
            oldest.setdefault(hardware, pod)
    return oldest


def _certify_on(plan: Plan, revision: Revision, pod: Pod) -> None:
    receipt = pod.report.receipt if pod.report else None
    # A pod keeps its receipt for as long as it is asked, so one that failed is not made again.
    if receipt is None or not _take(plan, revision, receipt, pod.name):
        plan.certifying_pods.add(pod.name)


def _rely_on_pinned(plan: Plan, revision: Revision, digest: str) -> None:
    offered = {
        name: receipt
        for name, receipt in plan.world.evidence.items()
        if name.endswith(f"-{abbreviate(digest)}")
    }
    if certified := passing_receipts(plan, revision):
        for hardware in _one_pod_of_each_uncertified_class(plan, revision):
            message = f"pods on {hardware} stay target-only: the pinned receipt is for "
            plan.obstacles.append(Obstacle("ProfileMismatch", message + min(certified), True))
    elif not offered:
        message = "the pinned receipt is missing: apply the ConfigMap that was sealed with it"
        plan.obstacles.append(Obstacle("EvidenceMissing", message, stalls=True))
    else:
        receipt = offered[min(offered)]
        if faults := check_pinned_receipt(plan.seals[revision.name], receipt):
            _refuse(plan, revision, faults, "its pods")
        elif receipt is not None:
            _take(plan, revision, receipt, None)


def _take(plan: Plan, revision: Revision, receipt: Receipt, pod: str | None) -> bool:
    """Keep the receipt and act on it. False where it holds back a revision that serves."""
    sealed = plan.seals[revision.name]
    if (kept := (receipt_key(sealed), receipt)) not in plan.receipts:
        plan.receipts.append(kept)
    if failure := _correctness_failure(receipt):
        set_latch(plan, revision, Rung.PRIOR_RELEASE, failure.replace(pod=pod))
    elif faults := check(sealed, Facts(receipt=receipt)):
        _refuse(plan, revision, faults, f"pods on {receipt.hardware}")
        return revision.succession is None
    else:
        message = f"Revision {revision.name} is certified on {receipt.hardware}"
        plan.notices.append(Notice("Certified", message))
    return True


def _refuse(plan: Plan, revision: Revision, faults: tuple[Fault, ...], pods: str) -> None:
    """A revision that serves is only held back."""
    if revision.succession is None:
        plan.amend(revision, faults=faults)
    else:
        message = f"{pods} stay target-only: {faults[0].message}"
        plan.obstacles.append(Obstacle(faults[0].reason, message, stalls=True))


def _correctness_failure(receipt: Receipt) -> Cause | None:
    report = receipt.correctness
    if report.requests and not report.failures:
        return None
    return OperatorReason.CERTIFICATION_FAILED.cause(
        f"speculation changed the output of {report.failures} of {report.requests} "
        f"requests on {receipt.hardware}",
        observed=report.failures,
        threshold=0,
    )
