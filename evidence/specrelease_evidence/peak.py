"""The rule for peak load: a gain seen in a quiet hour says nothing about a full batch."""

from collections.abc import Sequence

from specrelease_api.canary import Gate
from specrelease_api.ladder import Cause
from specrelease_api.receipts import Saturation
from specrelease_api.status import Interval, Look, Peak, Verdict
from specrelease_evidence import intervals
from specrelease_evidence.gate import Judgement, due_look, harm_of, look_at, show
from specrelease_evidence.table import Table

NEAR = 0.8
"""A pair is near the peak from this share of its concurrency up."""

# A replay is judged once, and promotion needs the gate as well, so nothing is left to share with.
_REPLAY_ALPHA = 0.05


def begin(replays: Sequence[Saturation | None], gate: Gate) -> Peak:
    """What the receipts show: the worst of the replays, one for each class of hardware."""
    measured = [replay for replay in replays if replay is not None]
    cap = max((replay.concurrency for replay in measured), default=None)
    looks = [_judge(Table.of(replay.pairs), gate, _REPLAY_ALPHA).look for replay in measured]
    worst = min(looks, key=lambda look: look.gain.lower if look.gain else -100, default=None)
    return Peak(
        concurrency=gate.peak_concurrency or cap,
        replay=worst if len(measured) == len(replays) else None,
    )


def review(peak: Peak, table: Table, gate: Gate) -> tuple[Peak, Cause | None]:
    """Count the live pairs near the peak, and take the looks that they allow."""
    if peak.concurrency is None:
        return peak, None
    near = table[table.concurrency >= NEAR * peak.concurrency]
    peak = peak.replace(pairs=len(near))
    while size := due_look(gate, len(near), peak.live.pairs if peak.live else 0):
        judgement = _judge(near[:size], gate, gate.alpha)
        peak = peak.replace(live=judgement.look)
        if judgement.harm:
            return peak, judgement.harm
    return peak, None


def assurance(peak: Peak) -> str | None:
    """Why the peak is safe, if that has been shown."""
    if peak.live and peak.live.verdict is Verdict.PASS:
        return f"near the peak, {peak.live.message}"
    if peak.replay and peak.replay.verdict is Verdict.PASS:
        return f"replayed at the batch cap, {peak.replay.message}"
    return None


def doubt(peak: Peak, gate: Gate) -> str | None:
    if assurance(peak):
        return None
    replayed = "there is no replay at the batch cap"
    if peak.replay:
        replayed = f"replayed at the batch cap, {peak.replay.message}"
    live = f"near the peak, {peak.live.message}" if peak.live else None
    if live is None and peak.concurrency is not None:
        least = NEAR * peak.concurrency
        live = f"{peak.pairs} of {gate.looks[0]} pairs ran at a concurrency of {least:.3g} or more"
    advice = None if gate.peak_concurrency else "set gate.peakConcurrency if the peak is lower"
    return "harm at peak load is not ruled out: " + "; ".join(
        filter(None, (replayed, live, advice))
    )


def wants_pairs(peak: Peak, gate: Gate) -> bool:
    looks_left = peak.live is None or peak.live.pairs < gate.looks[-1]
    return peak.concurrency is not None and looks_left and not assurance(peak)


def _judge(table: Table, gate: Gate, alpha: float) -> Judgement:
    gain, floor = intervals.gain(table, alpha), -gate.allowed_loss_percent

    def look(verdict: Verdict, message: str, gain: Interval | None) -> Look:
        return look_at(table, verdict, message).replace(gain=gain)

    if gain is None:
        return Judgement(look(Verdict.UNAVAILABLE, "goodput could not be measured", None))
    if gain.lower > floor:
        return Judgement(look(Verdict.PASS, f"goodput {show(gain)}", gain))
    if gain.upper >= floor:
        message = f"goodput {show(gain)} is not surely above {floor:+g}%"
        return Judgement(look(Verdict.INSUFFICIENT, message, gain))
    message = f"speculation lowers goodput at peak load: {show(gain)}"
    harm = harm_of("GoodputBelowBaselineAtPeak", message, gain.upper, floor)
    return Judgement(look(Verdict.FAIL, f"goodput {show(gain)}", gain), harm)
