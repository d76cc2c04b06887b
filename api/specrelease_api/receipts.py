"""What certification measures on one pod, and what is kept as proof."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from functools import lru_cache

from pydantic import NonNegativeInt

from specrelease_api.agent import Probe
from specrelease_api.blocks import Pair
from specrelease_api.bundle import Bundle, digest_of, release_id
from specrelease_api.ladder import Rung
from specrelease_api.wire import Json, Value

PINNED_PARTS = (
    "controller.profile",
    "evidence.receipt",
    "evidence.correctnessReport",
    "evidence.faultInjectionReport",
    "evidence.pairedReplayReport",
)
# Rounding depends on the batch, and may tip a near tie. A probe's prompts have few.
_MOST_DIFFERING_SHARE = 0.25


class ControlName(StrEnum):
    """How a revision's speculation is switched on and off."""

    LIVE = "Live"
    """In each pod, while it serves."""
    RESTART = "Restart"
    """By moving traffic between pods that always speculate and pods that never do."""


class Profile(Value):
    """Round times, valid only for the identity that they were measured on."""

    hardware: str
    kernel_build: str
    surface: Json
    """The runtime's own measurements; opaque to everything else."""


class CorrectnessReport(Value):
    """The same seeded requests, with and without speculation."""

    requests: NonNegativeInt
    failures: NonNegativeInt
    """Requests whose output broke the bundle's promise."""
    differing: NonNegativeInt | None = None
    """On a stock engine, those whose output changed at all. Its promise allows a few."""
    proposed: NonNegativeInt
    accepted: NonNegativeInt


class DrillReport(Value):
    """A walk down the ladder with requests in flight."""

    rungs: tuple[Rung, ...]
    """The rungs reached, in order."""
    requests: NonNegativeInt
    failures: NonNegativeInt
    """Requests that were dropped, or whose output broke the bundle's promise."""
    freed_bytes: int


class Saturation(Value):
    """The built-in workload at the batch cap, under the bundle's own policy and at K=0."""

    concurrency: NonNegativeInt
    pairs: tuple[Pair, ...]
    """Blocks of a few rounds each, too short for a tail: they measure goodput alone."""


class ReplayReport(Value):
    """The same requests, timed with and without speculation."""

    baseline_tokens_per_second: float
    speculative_tokens_per_second: float | None = None
    """Unset where a stock engine has no proposer."""
    saturation: Saturation | None = None
    """Unset where the bundle never speculates, or the pod was too slow to measure it."""


class Receipt(Value):
    """One bundle's certification on one hardware class. What was not measured is unset."""

    release_id: str
    hardware: str
    control: ControlName | None = None
    """The one that was certified. Unset, it follows from the bundle."""
    why_not_live: str | None = None
    """Set where an engine that has a shim is nonetheless under Restart."""
    row_invariant: bool | None = None
    """Whether a row's result is independent of the rows beside it on this hardware."""
    kv_tokens: NonNegativeInt | None = None
    """What the KV cache holds."""
    kv_tokens_needed: NonNegativeInt | None = None
    """One request of the longest context, plus a full batch's speculative rows."""
    profile: Profile | None = None
    correctness: CorrectnessReport
    drill: DrillReport | None = None
    replay: ReplayReport

    @property
    def is_refusal(self) -> bool:
        return self.why_not_live is not None and not self.correctness.requests

    def digests(self) -> dict[str, str]:
        """The value that pins each part, by the bundle's field for it."""
        parts = self.profile, self, self.correctness, self.drill, self.replay
        measured = zip(PINNED_PARTS, parts, strict=True)
        return {field: digest_of(part.to_json()) for field, part in measured if part}


def decided_control(bundle: Bundle, kept: Iterable[tuple[str, Receipt]]) -> ControlName:
    """Each receipt comes with its key. A shim's pods serve at K=0 until one of them decides it."""
    if not bundle.runtime.is_stock:
        return ControlName.LIVE
    certified = {receipt.control for receipt in receipts_of(bundle, kept)}
    is_live = bundle.has_shim and ControlName.RESTART not in certified
    return ControlName.LIVE if is_live else ControlName.RESTART


def lowest_in_place(bundle: Bundle, kept: Collection[tuple[str, Receipt]]) -> Rung:
    """Of a pod that changes K as it serves. To go lower, it is replaced."""
    if not bundle.has_shim or decided_control(bundle, kept) is ControlName.RESTART:
        return Rung.UNLOADED
    drills = (receipt.drill for receipt in receipts_of(bundle, kept))
    return next((drill.rungs[-1] for drill in drills if drill), Rung.TARGET_ONLY)


def receipts_of(bundle: Bundle, kept: Iterable[tuple[str, Receipt]]) -> list[Receipt]:
    return [receipt for key, receipt in kept if key == receipt_key(bundle)]


def why_probes_prove_nothing(
    sealed: Bundle, plain: Probe, speculative: Probe
) -> tuple[str, str] | None:
    """A reason and a message."""
    for pod, probe in (("a target-only pod", plain), ("a pod that speculates", speculative)):
        if None in probe.answers or not probe.answers:
            return "EngineFailsRequests", (
                f"{pod} failed {probe.answers.count(None)} of {len(probe.answers)} requests to "
                "/v1/completions, and is trying them again; see its log"
            )
    if sealed.speculates and not speculative.proposed:
        return "NothingDrafted", (
            "the engine reported no draft during certification, which so proves nothing; see in "
            "its log whether the proposer loaded, and that its metrics are on"
        )
    return None


def probed_receipt(sealed: Bundle, plain: Probe, speculative: Probe) -> Receipt:
    answers, compared = speculative.answers, sealed.speculates
    differing = sum(ours != theirs for ours, theirs in zip(answers, plain.answers, strict=False))
    return Receipt(
        release_id=receipt_key(sealed),
        hardware=sealed.runtime.engine,
        control=ControlName.RESTART,
        correctness=CorrectnessReport(
            requests=len(answers),
            failures=differing if differing > _MOST_DIFFERING_SHARE * len(answers) else 0,
            differing=differing if compared else None,
            proposed=speculative.proposed,
            accepted=speculative.accepted,
        ),
        replay=ReplayReport(
            baseline_tokens_per_second=plain.tokens_per_second,
            speculative_tokens_per_second=speculative.tokens_per_second if compared else None,
        ),
    )


def refusal_receipt(sealed: Bundle, why: str) -> Receipt:
    """It decides the control and certifies nothing, which pods of the two kinds then do."""
    nothing = Probe(answers=(), tokens_per_second=0, proposed=0, accepted=0)
    return probed_receipt(sealed, nothing, nothing).replace(why_not_live=why)


def pin_receipt(sealed: Bundle, receipt: Receipt) -> Bundle:
    document = sealed.to_json()
    for field, digest in receipt.digests().items():
        section, name = field.split(".")
        document.setdefault(section, {})[name] = digest
    return Bundle.model_validate(document)


@lru_cache(maxsize=4096)  # Each decision asks several times, and canonical JSON is slow.
def receipt_key(sealed: Bundle) -> str:
    """The ID that a bundle's receipts are kept under: its own, before it pinned any of them."""
    controller = sealed.controller.replace(profile=None)
    return release_id(sealed.replace(evidence=None, controller=controller))
