"""The seven checks that a bundle's parts fit together.

Each says what it can from the facts at hand, so the same table serves a file on a laptop, the
sealing Job with the models' metadata, and the operator with a loaded pod's receipt.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from specrelease_api.bundle import RNG_CONTRACT, SAMPLER_FEATURES, Bundle, Method, Promise
from specrelease_api.engines import checks as stock
from specrelease_api.engines import driver_of
from specrelease_api.engines.driver import Findings
from specrelease_api.ladder import Rung, steps_down
from specrelease_api.receipts import PINNED_PARTS, Receipt, receipt_key, receipts_of
from specrelease_api.wire import Value

_DRILL_RUNGS = tuple(rung for _, rung in steps_down(Rung.ENABLED, Rung.UNLOADED))


@dataclass(frozen=True)
class ModelFacts:
    """What a checkpoint's metadata says."""

    name: str
    checkpoint: str
    config: str
    tokenizer: str
    vocabulary: str
    tokens: int
    special_tokens: dict[str, int]
    unsupported: str | None = None
    """Why the runtime cannot run it; the sizes below are then unknown."""
    output_rows: int | None = None
    max_context: int | None = None
    padded_tokens: int | None = None
    """The vocabulary's size as a stock engine sees it."""
    misfits: tuple[str, ...] = ()
    """For a head, what it was made for that the target is not."""


@dataclass(frozen=True)
class Facts:
    """None stands for not known yet."""

    target: ModelFacts | None = None
    draft: ModelFacts | None = None
    kernel_build: str | None = None
    receipt: Receipt | None = None
    promoted_release_ids: tuple[str, ...] | None = None
    """The releases that a rollback would reach, nearest first."""
    adapters: str | None = None
    """Their digest."""


class Flaw(Value):
    """One way in which a bundle does not fit together."""

    reason: str
    """The check that found it. TokenizerMismatch: the draft's and the target's tokens, IDs, special
    tokens or `vocab_size` differ. TargetUnsupported: the target's architecture, quantization,
    topology, context or pins. ProposerMismatch: the proposer's method, architecture or pin, or a
    head made for another target. SamplerUnsupported: the verifier, its promise or the policy.
    ProfileMismatch: the hardware, kernel build, row invariance or pinned reports. ReserveTooSmall:
    the KV cache cannot hold the longest context and a batch's drafts. RollbackUnproven: the drill,
    or `rollback.priorReleaseId`. EvidenceRefused: a pinned receipt was altered or is another
    bundle's. ArgumentRefused: a stock engine's flag that the bundle decides, or a credential.
    LossyAcceptance: one that accepts tokens which the target would not have made."""
    field: str
    """The path within the bundle."""
    message: str
    """The fault in words."""


_RUNTIME_LISTS = ("args", "command", "worker_command", "expand")


class SealResult(Value):
    """What the sealing Job answers: exactly one of the three is set."""

    bundle: Bundle | None = None
    faults: tuple[Flaw, ...] = ()
    unavailable: str | None = None
    """Why the models' metadata could not be read this time."""
    adapter_commits: tuple[str, ...] = ()
    """In an abridged answer, those that sealing found, in order."""

    def abridged(self, given: Bundle) -> "SealResult":
        """Without the lists that the operator has already: a termination message holds 4 KiB."""
        if (sealed := self.bundle) is None:
            return self
        before, after = ((it.adapters and it.adapters.lora) or () for it in (given, sealed))
        commits = [new.revision for old, new in zip(before, after, strict=True) if old.can_move]
        short = sealed.replace(
            proposer=sealed.proposer.replace(args=None),
            runtime=sealed.runtime.replace(**dict.fromkeys(_RUNTIME_LISTS)),
            adapters=sealed.adapters and sealed.adapters.replace(lora=None),
        )
        return self.replace(bundle=short, adapter_commits=tuple(commits))

    def in_full(self, given: Bundle) -> "SealResult":
        """An older image abridges nothing, and knows no adapters."""
        if (sealed := self.bundle) is None:
            return self
        adapters, commits = sealed.adapters, iter(self.adapter_commits)
        if adapters and given.adapters and given.adapters.lora is not None:
            lora = (
                it.replace(revision=next(commits, None)) if it.can_move else it
                for it in given.adapters.lora
            )
            adapters = adapters.replace(lora=tuple(lora))
        lists = {name: getattr(given.runtime, name) for name in _RUNTIME_LISTS}
        proposer = sealed.proposer.replace(args=given.proposer.args)
        runtime = sealed.runtime.replace(**lists)
        return SealResult(
            bundle=sealed.replace(proposer=proposer, runtime=runtime, adapters=adapters)
        )


def _pin(field: str, pinned: str | None, found: str | None) -> Findings:
    if pinned is not None and found is not None and pinned != found:
        yield field, f"{field} is pinned to {pinned}, but found {found}"


def _tokenizer(bundle: Bundle, facts: Facts) -> Findings:
    target, draft = facts.target, facts.draft
    if target is None:
        return
    if draft is not None and draft.vocabulary != target.vocabulary:
        yield (
            "proposer.model",
            f"the draft {draft.name} has another tokenizer than the target {target.name}: "
            f"{draft.tokens} tokens against {target.tokens}"
            + (", with different IDs" if draft.tokens == target.tokens else ""),
        )
    elif draft is not None and draft.special_tokens != target.special_tokens:
        differing = sorted(draft.special_tokens.keys() ^ target.special_tokens.keys())
        yield (
            "proposer.model",
            f"the tokenizers of the draft {draft.name} and the target {target.name} "
            f"disagree on which tokens are special: {', '.join(differing[:4])}",
        )
    yield from _pin("target.tokenizer", bundle.target.tokenizer, target.tokenizer)
    yield from _pin("proposer.vocabulary", bundle.proposer.vocabulary, target.vocabulary)


def _padding(bundle: Bundle, facts: Facts) -> Findings:
    target, draft = facts.target, facts.draft
    if bundle.proposer.method is not Method.DRAFT or target is None or draft is None:
        return
    if draft.vocabulary != target.vocabulary or not (target.padded_tokens and draft.padded_tokens):
        return
    if abs(target.padded_tokens - draft.padded_tokens) > (most := driver_of(bundle).padding_gap):
        yield (
            "proposer.model",
            f"the draft {draft.name} has vocab_size {draft.padded_tokens} and the target "
            f"{target.name} has {target.padded_tokens}, but {bundle.runtime.engine} needs them "
            + (f"within {most}" if most else "equal"),
        )


def _device(bundle: Bundle, facts: Facts) -> Findings:
    yield from stock.for_stock_engines_alone(bundle)
    for axis, degree in bundle.runtime.topology:
        if degree not in (1, None):
            yield (
                f"runtime.topology.{axis}",
                f"topology {axis}={degree} is not supported: a replica runs on one device",
            )
    yield from _target(bundle, facts)


def _target(bundle: Bundle, facts: Facts) -> Findings:
    yield from _pin(
        "adapters.digest", bundle.adapters.digest if bundle.adapters else None, facts.adapters
    )
    if (target := facts.target) is None:
        return
    if target.unsupported:
        yield "target.model", f"the target {target.name} cannot run: {target.unsupported}"
    context = bundle.runtime.max_context
    if context and target.max_context and context > target.max_context:
        yield (
            "runtime.maxContext",
            f"a context of {context} tokens is past the target's limit of {target.max_context}",
        )
    yield from _pin("target.checkpoint", bundle.target.checkpoint, target.checkpoint)
    yield from _pin("target.config", bundle.target.config, target.config)


def _proposer(bundle: Bundle, facts: Facts) -> Findings:
    proposer = bundle.proposer
    if proposer.model is None:
        heads = (Method.EAGLE, Method.EAGLE3) if bundle.runtime.is_stock else (Method.EAGLE3,)
        if proposer.method in heads:
            yield "proposer.model", f"method {proposer.method} needs a model"
        in_target = proposer.is_in_target
        if in_target and proposer.revision not in (None, bundle.target.revision):
            yield "proposer.revision", "a head with no model has target.revision: leave this out"
        for field in (*(() if in_target else ("revision",)), "artifact", "prefill", "file"):
            if getattr(proposer, field) is not None:
                yield f"proposer.{field}", f"method {proposer.method} takes no {field}"
    if (draft := facts.draft) is None:
        return
    if draft.unsupported:
        yield "proposer.model", f"the draft {draft.name} cannot run: {draft.unsupported}"
    if draft.misfits:
        made_for = "; ".join(draft.misfits)
        yield "proposer.model", f"the head {draft.name} was made for another target: {made_for}"
    # More rows than tokens is only padding.
    if draft.output_rows is not None and draft.output_rows < draft.tokens:
        yield (
            "proposer.model",
            f"the draft {draft.name} scores {draft.output_rows} of its {draft.tokens} tokens",
        )
    yield from _pin("proposer.artifact", proposer.artifact, draft.checkpoint)


def _sampler(bundle: Bundle, facts: Facts) -> Findings:
    verifier = bundle.verifier
    if unknown := sorted(set(verifier.sampler_features) - set(SAMPLER_FEATURES)):
        yield (
            "verifier.samplerFeatures",
            f"the verifier does not support {', '.join(unknown)}; "
            f"it supports {', '.join(SAMPLER_FEATURES)}",
        )
    if verifier.rng_contract != RNG_CONTRACT:
        yield (
            "verifier.rngContract",
            f"RNG contract {verifier.rng_contract} is not supported; use {RNG_CONTRACT}",
        )
    if verifier.algorithm == "rejection" and verifier.promise is not Promise.DISTRIBUTION:
        yield (
            "verifier.promise",
            f"the rejection verifier cannot keep {verifier.promise}; promise Distribution",
        )


def _profile(bundle: Bundle, facts: Facts) -> Findings:
    yield from _pin("runtime.kernelBuild", bundle.runtime.kernel_build, facts.kernel_build)
    if (receipt := facts.receipt) is None:
        return
    if receipt.profile is None:
        yield "controller.profile", "the receipt has no profile"
        return
    yield from _pin(
        "runtime.kernelBuild", bundle.runtime.kernel_build, receipt.profile.kernel_build
    )
    yield from _pin("runtime.hardware", bundle.runtime.hardware, receipt.hardware)
    if receipt.profile.hardware != receipt.hardware:
        yield (
            "controller.profile",
            f"the profile was measured on {receipt.profile.hardware}, not {receipt.hardware}",
        )
    if bundle.verifier.promise is Promise.TOKEN_EQUALITY and not receipt.row_invariant:
        yield (
            "verifier.promise",
            f"the kernels on {receipt.hardware} depend on the batch, "
            "so they cannot keep TokenEquality",
        )
    yield from _pinned_reports(bundle, facts)


def _pinned_reports(bundle: Bundle, facts: Facts) -> Findings:
    if facts.receipt is None or (bundle.evidence is None and bundle.controller.profile is None):
        return  # Digests are slow to take, and this runs with every decision.
    digests = facts.receipt.digests()
    for field in PINNED_PARTS:
        section, name = field.split(".")
        found = digests.get(field, "not measured")
        yield from _pin(field, bundle.to_json().get(section, {}).get(name), found)


def _reserve(bundle: Bundle, facts: Facts) -> Findings:
    runtime = bundle.runtime
    if facts.receipt is not None:
        held, needed = facts.receipt.kv_tokens or 0, facts.receipt.kv_tokens_needed or 1
    elif runtime.kv_cache_tokens and runtime.max_context:
        speculative_rows = bundle.proposer.max_depth * (runtime.max_batch or 1)
        held = runtime.kv_cache_tokens
        needed = runtime.max_context + (speculative_rows if bundle.speculates else 0)
    else:
        return
    if held < needed:
        yield (
            "runtime.kvCacheTokens",
            f"the KV cache holds {held} tokens, but the longest context and a batch's "
            f"speculative rows need {needed}",
        )


def _prior(bundle: Bundle, facts: Facts) -> Findings:
    pinned = bundle.rollback.prior_release_id if bundle.rollback else None
    if facts.promoted_release_ids is not None:
        reached = next(iter(facts.promoted_release_ids), "no promoted release")
        yield from _pin("rollback.priorReleaseId", pinned, reached)


def _rollback(bundle: Bundle, facts: Facts) -> Findings:
    yield from _prior(bundle, facts)
    if facts.receipt is None:
        return
    if (drill := facts.receipt.drill) is None:
        yield "rollback", "the receipt has no rollback drill"
        return
    if missed := [rung for rung in _DRILL_RUNGS if rung not in drill.rungs]:
        yield "rollback", f"the rollback drill did not reach {missed[0]}"
    if drill.failures or not drill.requests:
        yield (
            "rollback",
            f"the rollback drill dropped or changed {drill.failures} of {drill.requests} requests",
        )


CHECKS: dict[str, Callable[[Bundle, Facts], Findings]] = {
    "TokenizerMismatch": _tokenizer,
    "TargetUnsupported": _device,
    "ProposerMismatch": _proposer,
    "SamplerUnsupported": _sampler,
    "ProfileMismatch": _profile,
    "ReserveTooSmall": _reserve,
    "RollbackUnproven": _rollback,
}
STOCK_CHECKS: dict[str, Callable[[Bundle, Facts], Findings]] = {
    "TokenizerMismatch": lambda bundle, facts: chain(
        _tokenizer(bundle, facts), _padding(bundle, facts)
    ),
    "TargetUnsupported": lambda bundle, facts: chain(stock.target(bundle), _target(bundle, facts)),
    "ProposerMismatch": lambda bundle, facts: chain(
        stock.proposer(bundle), _proposer(bundle, facts)
    ),
    "SamplerUnsupported": lambda bundle, _: stock.promise(bundle),
    "LossyAcceptance": lambda bundle, _: stock.lossless(bundle),
    "ArgumentRefused": lambda bundle, _: stock.arguments(bundle),
    "ProfileMismatch": _pinned_reports,
    "RollbackUnproven": _prior,
}


def check(bundle: Bundle, facts: Facts) -> tuple[Flaw, ...]:
    return tuple(
        Flaw(reason=reason, field=field, message=message)
        for reason, findings in (STOCK_CHECKS if bundle.runtime.is_stock else CHECKS).items()
        for field, message in findings(bundle, facts)
    )


def check_credentials(bundle: Bundle) -> tuple[Flaw, ...]:
    """Apart from the rest: it comes before the sealing Job, and is not asked of a stored seal."""
    findings = stock.credentials(bundle) if bundle.runtime.is_stock else ()
    return tuple(Flaw(reason="ArgumentRefused", field=at, message=why) for at, why in findings)


def why_not_live(bundle: Bundle, kept: Iterable[tuple[str, Receipt]]) -> str | None:
    """Of a bundle under Restart whose seal could have had a shim."""
    driver = driver_of(bundle)
    if not (driver.shim and bundle.speculates and bundle.runtime.control):
        return None
    stored = (receipt.why_not_live for receipt in receipts_of(bundle, kept))
    why = next(filter(None, stored), None) or driver.why_not_live(bundle)
    return why or "runtime.control is restart"


def why_shim_failed(bundle: Bundle, problem: str | None) -> str | None:
    """If that is what a pod's problem, which holds its engine's last words, comes to."""
    return driver_of(bundle).blames_shim(problem) if problem else None


def check_pinned_receipt(sealed: Bundle, receipt: Receipt | None) -> tuple[Flaw, ...]:
    """For a receipt that came with the release, and not from one of its pods."""
    field, pinned = "evidence.receipt", sealed.evidence.receipt if sealed.evidence else None
    if receipt is None or receipt.digests()[field] != pinned:
        message = f"the receipt has been altered: it no longer has the digest {pinned}"
    elif receipt.release_id != receipt_key(sealed):
        message = (
            f"the receipt is of another bundle, {receipt.release_id}; after editing a sealed "
            "bundle, remove evidence and controller.profile to have it certified again"
        )
    else:
        return ()
    return (Flaw(reason="EvidenceRefused", field=field, message=message),)
