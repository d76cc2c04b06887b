"""A bundle is proven on each hardware class before any pod of that class speculates.

A bundle that pins its receipt is never certified again: it runs on that receipt, or not at all.
"""

from dataclasses import replace

from specrelease_api.bundle import abbreviate
from specrelease_api.compatibility import Facts, Flaw, check, check_pinned_receipt
from specrelease_api.ladder import Rung
from specrelease_api.reasons import OperatorReason
from specrelease_api.receipts import Receipt, receipt_key
from specrelease_api.status import Revision
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.judge.latches import set_latch
from specrelease_operator.decide.receipts import (
    Certification,
    is_correct,
    one_pod_of_each_uncertified_class,
    passing_receipts,
)
from specrelease_operator.decide.state import Obstacle, State


def certify(state: State) -> State:
    for revision in state.sealed_revisions:
        certification = certification_of(state, revision)
        state = _reject(state, revision, certification.faults)
        for receipt, pod in certification.offered:
            state = _keep_receipt(state, revision, receipt, pod)
    return state


def certification_of(state: State, revision: Revision) -> Certification:
    wanted = revision.name == state.current.name or state.is_stable(revision)
    if not wanted or revision.faults or state.latch_of(revision):
        return Certification()
    sealed = state.seals[revision.name]
    if sealed.evidence and sealed.evidence.receipt:
        return _pinned(state, revision, sealed.evidence.receipt)
    return control_of(state, sealed).certification(state, revision)


def _pinned(state: State, revision: Revision, digest: str) -> Certification:
    if certified := passing_receipts(state, revision):
        for hardware in one_pod_of_each_uncertified_class(state, revision):
            message = f"pods on {hardware} stay target-only: the pinned receipt is for "
            return Certification(
                obstacle=Obstacle("ProfileMismatch", message + min(certified), stalls=True)
            )
        return Certification()
    names = [name for name in state.world.evidence if name.endswith(f"-{abbreviate(digest)}")]
    if not names:
        message = "the pinned receipt is missing: apply the ConfigMap that was sealed with it"
        return Certification(obstacle=Obstacle("EvidenceMissing", message, stalls=True))
    receipt = state.world.evidence[min(names)]
    faults = check_pinned_receipt(state.seals[revision.name], receipt)
    return Certification(
        offered=((receipt, None),) if receipt and not faults else (), faults=faults
    )


def _keep_receipt(state: State, revision: Revision, receipt: Receipt, pod: str | None) -> State:
    sealed, report = state.seals[revision.name], receipt.correctness
    if (kept := (receipt_key(sealed), receipt)) not in state.receipts:
        state = replace(state, receipts=(*state.receipts, kept))
    if receipt.is_refusal:
        message = f"Revision {revision.name} is switched by replacing pods: {receipt.why_not_live}"
        return state.with_notice("NotLive", message, warning=True)
    if not is_correct(receipt):
        failure = OperatorReason.CERTIFICATION_FAILED.cause(
            f"speculation changed the output of {report.failures} of {report.requests} "
            f"requests on {receipt.hardware}",
            observed=report.failures,
            threshold=0,
        )
        return set_latch(state, revision, Rung.PRIOR_RELEASE, failure.replace(pod=pod))
    if faults := check(sealed, Facts(receipt=receipt)):
        return _reject(state, revision, faults)
    message = f"Revision {revision.name} is certified on {receipt.hardware}"
    return state.with_notice("Certified", message)


def _reject(state: State, revision: Revision, faults: tuple[Flaw, ...]) -> State:
    """A revision that serves is only held back, by its want of a passing receipt."""
    is_rejected = faults and revision.succession is None
    return state.with_revision(revision, faults=faults) if is_rejected else state
