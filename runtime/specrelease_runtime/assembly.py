"""From a sealed bundle to the parts of an engine."""

from specrelease_api.bundle import Bundle, Method, Policy, Promise, release_id
from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.policies import BatchSchedule, DepthPolicy, Fixed
from specrelease_runtime.engine.proposer import Proposer
from specrelease_runtime.engine.settings import Algorithm, Prefill, Settings
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.eagle3 import Eagle3Proposer, Head
from specrelease_runtime.proposers.ngram import NgramProposer

DEFAULT_AUDIT_PERCENT = 1.0
NUMERICAL_TOLERANCE = 0.25
"""How far a log-probability may move where sums are not taken in one fixed order."""


def settings_of(bundle: Bundle, vocabulary: int) -> Settings:
    proposer, runtime = bundle.proposer, bundle.runtime
    # A head that misses a prompt has the target read it again.
    taps = proposer.method is Method.EAGLE3 and bundle.speculates
    return Settings(
        vocabulary=vocabulary,
        max_depth=0 if proposer.method is Method.NONE else proposer.max_depth,
        algorithm=Algorithm(bundle.verifier.algorithm),
        prefill=Prefill(proposer.prefill or (Prefill.PROMPTS if taps else Prefill.LAZY)),
        has_draft_model=proposer.model is not None and proposer.placement != "remote",
        dtype=bundle.target.dtype,
        row_invariant=bundle.verifier.promise is Promise.TOKEN_EQUALITY,
        graph_buckets=runtime.graph_buckets,
        max_batch=runtime.max_batch,
        max_context=runtime.max_context,
        kv_tokens=runtime.kv_cache_tokens,
        release_id=release_id(bundle),
        identity=_identity_of(bundle),
    )


def _identity_of(bundle: Bundle) -> tuple[tuple[str, str], ...]:
    """Limits are left out: they only decide how much of a profile's support is used."""
    target, proposer = bundle.target, bundle.proposer
    fields = {
        "target.checkpoint": target.checkpoint,
        "target.config": target.config,
        "target.tokenizer": target.tokenizer,
        "target.dtype": target.dtype,
        "proposer.method": proposer.method,
        "proposer.artifact": proposer.artifact,
        "proposer.quantization": proposer.quantization,
        "proposer.minConfidence": proposer.min_confidence,
        "proposer.placement": proposer.placement,
        "verifier.algorithm": bundle.verifier.algorithm,
        "verifier.promise": bundle.verifier.promise,
        "runtime.graphBuckets": bundle.runtime.graph_buckets,
    }
    return tuple((name, "unset" if it is None else str(it)) for name, it in fields.items())


def policy_of(bundle: Bundle) -> DepthPolicy:
    if not bundle.speculates:
        return Fixed(0)
    deepest = bundle.proposer.max_depth
    if bundle.controller.policy is Policy.FIXED_K:
        return Fixed(deepest)
    if steps := bundle.controller.schedule:
        return BatchSchedule([(it.up_to_batch, min(it.depth, deepest)) for it in steps])
    return Adaptive(deepest)


def load_proposer(bundle: Bundle, target: LoadedTarget) -> Proposer | None:
    if bundle.proposer.placement == "remote":
        return None  # The supervisor links to it, if the bundle speculates at all.
    match bundle.proposer.method:
        case Method.NONE:
            return None
        case Method.NGRAM:
            return NgramProposer(bundle.proposer.min_confidence)
        case Method.DRAFT | Method.EAGLE3 as method:
            # The hub's client is slow to import, and most pods never need it here.
            from specrelease_pod.sealing.sources import fetch_draft

            floor, quantized = bundle.proposer.min_confidence, bool(bundle.proposer.quantization)
            if method is Method.EAGLE3:
                return Eagle3Proposer(Head(fetch_draft(bundle), target), target, floor)
            return DraftProposer.load(fetch_draft(bundle), target, floor, quantized=quantized)
        case method:
            raise ValueError(f"method {method} needs a stock engine")


def audit_percent_of(bundle: Bundle) -> float:
    percent = bundle.verifier.audit_percent
    return DEFAULT_AUDIT_PERCENT if percent is None else percent


def tolerance_of(bundle: Bundle, target: LoadedTarget) -> float:
    bounded = bundle.verifier.promise is Promise.BOUNDED_NUMERICAL
    return NUMERICAL_TOLERANCE if bounded or not target.model.kernels.row_invariant else 0.0
