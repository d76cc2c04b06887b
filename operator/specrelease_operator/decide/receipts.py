"""What the kept receipts prove of a revision, and what is on offer for the rest."""

from dataclasses import dataclass

from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import Facts, Flaw, check
from specrelease_api.receipts import Receipt, receipt_key
from specrelease_api.status import Revision
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.world import Pod, by_age


@dataclass(frozen=True)
class Certification:
    """Of what no kept receipt covers yet."""

    asked: tuple[str, ...] = ()
    """The pods that are to do the work."""
    offered: tuple[tuple[Receipt, str | None], ...] = ()
    """Each with its pod, if one pod made it."""
    faults: tuple[Flaw, ...] = ()
    """Of a pinned receipt."""
    obstacle: Obstacle | None = None


def passing_receipts(state: State, revision: Revision) -> dict[str, Receipt]:
    """By hardware class. Failed ones are kept as evidence, and count for nothing."""
    sealed = state.seals[revision.name]
    key = receipt_key(sealed)
    return {
        receipt.hardware: receipt
        for kept_under, receipt in state.receipts
        if kept_under == key and passes(sealed, receipt)
    }


def passes(sealed: Bundle, receipt: Receipt) -> bool:
    return is_correct(receipt) and not check(sealed, Facts(receipt=receipt))


def is_correct(receipt: Receipt) -> bool:
    return receipt.correctness.requests > 0 and not receipt.correctness.failures


def one_pod_of_each_uncertified_class(state: State, revision: Revision) -> dict[str, Pod]:
    certified = passing_receipts(state, revision)
    oldest: dict[str, Pod] = {}
    for pod in by_age(state.world.pods_of(revision.name)):
        hardware = pod.report.hardware if pod.report else None
        if hardware and hardware not in certified and not pod.stopping:
            oldest.setdefault(hardware, pod)
    return oldest
