"""What each reason code means to the person on call, and what to do about it."""

from typing import NamedTuple

from specrelease_api.reasons import OperatorReason, Reason


class Guidance(NamedTuple):
    meaning: str
    advice: str
    detail: str = ""
    """More on when it fires, which only the runbook prints."""
    figures: str = ""
    """What its `observedValue` and `threshold` hold."""


_CAUGHT = "The round was thrown away, so no client saw it."
_OUR_BUG = "Do not retry the same image. Keep this event and the pod's log, and report a bug."
_SHALLOWER = "Lower `bundle.proposer.maxDepth`, or set `bundle.proposer.minConfidence`."
_OBJECTIVE = (
    "See whether it recovers at K=0. If it does not, the pod is overloaded: add replicas. If it "
    "does, lower `bundle.proposer.maxDepth`."
)
_NO_GAIN = (
    "Use the `adaptive` policy, which turns speculation off where it loses, or a cheaper or more "
    "accurate proposer. Measure it with `specrelease evaluate` before you release it."
)
_LENGTH = "a length and the bound that it crossed, where the check has a number"
_QUANTILE = "the upper bound on the quantile, and the objective, in seconds"
_OCCURRENCES = "the occurrences since the pod last told of it, and 0"
_RISE = "the lower bound on the rise in percentage points, and `maxErrorIncreasePoints`"
_RECOMPUTED = "Every KV row is computed again."

RUNBOOK: dict[str, Guidance] = {
    Reason.CACHE_INVARIANT: Guidance(
        f"A KV cache's length, state or pages were wrong. {_CAUGHT}",
        _OUR_BUG,
        detail=_RECOMPUTED,
        figures=_LENGTH,
    ),
    Reason.INVALID_PROPOSAL: Guidance(
        f"The proposer gave drafts that it may not give. {_CAUGHT}",
        _OUR_BUG,
        detail="Such drafts are too many, outside the vocabulary, or made from a stale cache.",
        figures=_LENGTH,
    ),
    Reason.INVALID_VERDICT: Guidance(
        f"The verifier accepted tokens that it may not accept. {_CAUGHT}",
        _OUR_BUG,
        detail="Such tokens are not a prefix of the drafts, or run past a stop.",
        figures=_LENGTH,
    ),
    Reason.AUDIT_MISMATCH: Guidance(
        "The target alone read a finished request again and disagreed. That reply was sent, and "
        "others since the last good audit may be wrong too.",
        "Check the pod's node for memory or GPU errors. If it is sound, do not retry the same "
        "image, and report a bug.",
        detail=_RECOMPUTED,
        figures="the error in a log-probability and the tolerance, or the wrong tokens and 0",
    ),
    OperatorReason.CERTIFICATION_FAILED: Guidance(
        "Speculation changed the output of test requests. No client's request used it.",
        "If these kernels are not row-invariant, promise `BoundedNumerical` in `bundle.verifier`. "
        "Otherwise report a bug, with the hardware class.",
        figures="the requests that failed, and 0",
    ),
    Reason.PROPOSER_FAILED: Guidance(
        "The proposer raised an error, most often for lack of memory.",
        "Read the pod's log. Give it more memory, lower `bundle.runtime.kvCacheTokens`, or set "
        "`bundle.proposer.quantization`.",
    ),
    Reason.VERIFICATION_FAILED: Guidance(
        "The target raised an error in a round with drafts, most often for lack of memory.",
        "Read the pod's log. Give it more memory, or lower `bundle.proposer.maxDepth` or "
        "`bundle.runtime.maxBatch`.",
        detail="It does not count toward a latch if rounds fail at K=0 too.",
    ),
    Reason.RESERVE_BREACHED: Guidance(
        "The pod has too little free memory for drafts beside an ordinary round.",
        "Raise its memory limit or lower `bundle.runtime.kvCacheTokens`. On a GPU, look for "
        "another process on the device.",
        figures="the bytes of headroom, and `minHeadroomBytes`",
    ),
    Reason.DRAFTER_OVERLOADED: Guidance(
        "The remote drafter missed deadlines, refused work or could not be reached.",
        "Check the drafter's pods and the network to them. If they are well, raise "
        "`drafter.replicas`.",
        detail="It fires when 4 of the last 16 asks had no usable answer in time, or none has "
        "come for four deadlines and at least a second.",
        figures="the missed asks or the seconds of silence, and their limit",
    ),
    Reason.TPOT_ABOVE_OBJECTIVE: Guidance(
        "Requests that used drafts were slower for each token than `maxTpotSeconds`.",
        _OBJECTIVE,
        figures=_QUANTILE,
    ),
    Reason.DURATION_ABOVE_OBJECTIVE: Guidance(
        "Requests that used drafts took longer than `maxRequestSeconds`.",
        _OBJECTIVE,
        figures=_QUANTILE,
    ),
    Reason.STABILITY_MARGIN_LOW: Guidance(
        "Requests arrive almost as fast as the pod can finish them, and its queue grows.",
        "Add replicas. Speculation spends compute that a saturated pod does not have.",
        detail="It fires only while the pod speculates with no proven gain.",
        figures="the stability margin, and `minStabilityMargin`",
    ),
    Reason.PROFILE_DRIFTED: Guidance(
        "Rounds are far slower than the pod's profile, which it now measures again.",
        "If it recurs, look for a busy neighbour, a CPU limit or a throttled GPU on that node.",
        detail="It must last for `dwellSeconds`.",
        figures="the median round over the profile's envelope, and `maxProfileDrift`",
    ),
    Reason.GOODPUT_BELOW_BASELINE: Guidance(
        "Requests were surely slower with speculation than at K=0.",
        _NO_GAIN,
        detail="In a canary it is the gate's verdict. Outside one, a pod that has a profile and "
        "mostly speculates fires it once the loss has lasted for `dwellSeconds`.",
        figures="the upper bound on the gain, and its floor, in percent",
    ),
    OperatorReason.HOLDBACK_BELOW_BASELINE: Guidance(
        "A promoted release has become slower than K=0, so its traffic or load has changed.",
        "Compare acceptance and load on the dashboard with the time of the promotion. If the "
        "change will last, release another proposer or the `adaptive` policy.",
        detail="It suspends every pod, and is the only slowness after promotion that latches by "
        "default.",
        figures="the recent gain and the allowed loss, in percent",
    ),
    OperatorReason.GOODPUT_BELOW_BASELINE_AT_PEAK: Guidance(
        "Near peak load, requests were surely slower with speculation than at K=0.",
        "Use the `adaptive` policy, or a `batch_schedule` that ends at K=0.",
        figures="the upper bound on the gain, and minus `maxLossPercent`",
    ),
    OperatorReason.TAIL_ABOVE_MARGIN: Guidance(
        "Speculation made the slowest stretches of a stream slower than the gate allows.",
        f"{_SHALLOWER} If clients do not mind, raise `canary.gate.maxTailIncreasePercent`.",
        figures="the lower bound on the increase, and `maxTailIncreasePercent`",
    ),
    OperatorReason.TTFT_ABOVE_MARGIN: Guidance(
        "The first token came later than the gate allows.",
        "Leave `bundle.proposer.prefill` at `lazy`, or use a smaller draft model. For a larger "
        "target, raise `canary.gate.maxTtftIncreasePercent`.",
        detail="It is compared with K=0 and with the serving revision.",
        figures="the lower bound on the increase, and `maxTtftIncreasePercent`",
    ),
    OperatorReason.ERROR_RATE_ABOVE_MARGIN: Guidance(
        "The candidate failed more requests than its baseline.",
        "Find the errors in its pods' logs, and fix their cause before you retry.",
        detail="It is a share of the requests that were not refused. A rise that is not yet sure "
        "keeps the stage from passing.",
        figures=_RISE,
    ),
    OperatorReason.REFUSALS_ABOVE_MARGIN: Guidance(
        "The candidate turned away requests that its baseline serves.",
        "Look for a lower `maxContext`, `maxBatch` or `kvCacheTokens`, a draft with a shorter "
        "context, or an option that the engine refuses while it speculates.",
        detail="Against K=0, the rise must hold from pair to pair, which a burst does not. "
        "Between pods or revisions, the candidate must serve less than the share that it "
        "is sent, or show the rise in most of its pods and at least two.",
        figures=_RISE,
    ),
    OperatorReason.HANG_UPS_ABOVE_MARGIN: Guidance(
        "More clients gave up on the candidate than on its baseline.",
        "Compare its time to first token and its queue with your clients' timeouts.",
        detail="It is judged as refusals are, as a share of the requests that were not refused.",
        figures=_RISE,
    ),
    OperatorReason.KEEPS_TRIPPING: Guidance(
        "One of the candidate's pods suspended speculation again and again within a stage.",
        "The message names the pod's own reason code: follow the advice for that one.",
        figures="the suspensions, and their limit of 3",
    ),
    OperatorReason.SLOWER_THAN_SERVING: Guidance(
        "The candidate is slower than the revision that serves, at equal load and with the time "
        "that requests wait.",
        "Rule out a slow node. If you expect the cost, raise `canary.gate.maxSlowdownPercent` "
        "and retry.",
        figures="the upper bound on the change in end-to-end speed, and minus `maxSlowdownPercent`",
    ),
    OperatorReason.SLO_GUARD_FAILED: Guidance(
        "The service broke a limit of `canary.prometheus.slo` during the canary.",
        "See whether it recovered with the rollback. If not, the candidate was not the cause: "
        "fix the service, and then retry.",
        figures="the percent of requests that broke the limit, and the most that may",
    ),
    OperatorReason.CHECK_FAILED: Guidance(
        "One of your `canary.prometheus.checks` was out of bounds.",
        "Plot its query over the stage. Retry only if the candidate was not the cause.",
        figures="the last reading, and the bound that it crossed",
    ),
    OperatorReason.INCONCLUSIVE: Guidance(
        "The stage ended with proof of neither gain nor harm.",
        "Give it more traffic, exposure or time, or judge it on `canary.replay`, and retry.",
        detail="`canary.onInconclusive` says what follows.",
    ),
    OperatorReason.MANUAL_ROLLBACK: Guidance(
        "A person or a pipeline asked for the rollback.",
        "Ask whoever did before you undo it. `kubectl specrelease history` says who and why.",
    ),
    OperatorReason.MAX_STATE: Guidance(
        "`spec.maxState` holds every revision down.",
        "Raise it where the release is declared, and speculation comes back.",
    ),
    OperatorReason.STOPPED: Guidance(
        "A Hold of type Stop holds every revision down.",
        "`kubectl specrelease start` lifts it, with the same NAME, `--all` or `-A` as the stop.",
    ),
    Reason.SAMPLER_NOT_CERTIFIED: Guidance(
        "A request ran at K=0, since it used a sampler feature that the bundle does not list.",
        "If many do, add the feature to `bundle.verifier.samplerFeatures`.",
        figures=_OCCURRENCES,
    ),
    Reason.DRAFT_CACHE_BEHIND: Guidance(
        "A request ran at K=0 while the proposer caught up with its tokens.",
        "That is usual for long prompts. `bundle.proposer.prefill: always` reads them sooner.",
        detail="Under `prefill: eligible` it may never read them.",
        figures=_OCCURRENCES,
    ),
    Reason.SHAPE_NOT_PROFILED: Guidance(
        "A round ran at K=0, since the profile does not cover its batch and context.",
        "Only the gain on such rounds is lost. If they are common, certify on a node that is "
        "otherwise idle, so that the profile covers more.",
        figures=_OCCURRENCES,
    ),
    Reason.PROFILE_REFUSED: Guidance(
        "The pod stays at K=0, since its profile is for other hardware, kernels or models.",
        "Schedule it on the hardware that the bundle pins, or take the pin out.",
        figures=_OCCURRENCES,
    ),
    Reason.PROPOSER_NOT_LOADED: Guidance(
        "The proposer did not load. The pod serves at K=0 and tries again every 30 seconds.",
        "Check that the pod can fetch the draft model, and has the memory for it.",
        figures=_OCCURRENCES,
    ),
}

UNKNOWN = Guidance(
    "This reason code is newer than this copy of specrelease.",
    "Upgrade it, or read the runbook of the operator's version.",
)
