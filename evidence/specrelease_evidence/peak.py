"""The rule for peak load: a gain seen in a quiet hour says nothing about a full batch."""

from collections.abc import Sequence

from specrelease_api.blocks import Day
from specrelease_api.canary import Gate
from specrelease_api.findings import Look, Peak, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_api.receipts import Saturation
from specrelease_evidence import goodput
from specrelease_evidence.gate import NEAR_PEAK, Judgement, awaited_load, due_look, look_at
from specrelease_evidence.table import Table

# A replay is judged once. It ends sooner when its spread is small by chance, which makes this 5%.
_REPLAY_ALPHA = 0.035
_BUSY_SHARE = 0.4
"""Of the batch cap. With no day to go by, a lighter load may be a quiet hour."""


def begin(
    replays: Sequence[Saturation | None],
    gate: Gate,
    day: Day | None = None,
    *,
    backs_off: bool,
    cap: int | None = None,
) -> Peak:
    """What the receipts show: the worst of the replays, one for each class of hardware.

    A replay's acceptance is not the service's. Breaking even there is enough only for a
    controller that `backs_off` to K=0 when it loses; any other must keep its gain. The bundle's
    batch `cap` stands in where no replay says what it is.
    """
    floor = -gate.allowed_loss_percent if backs_off else gate.min_gain_percent
    measured = [replay for replay in replays if replay is not None]
    cap = max((replay.concurrency for replay in measured), default=cap)
    looks = [_judge(Table.of(replay.pairs), floor, _REPLAY_ALPHA).look for replay in measured]
    worst = min(looks, key=lambda look: look.gain.lower if look.gain else -100, default=None)
    return Peak(
        concurrency=gate.peak_concurrency or (day.peak if day else cap),
        replay=worst if len(measured) == len(replays) else None,
    )


def review(peak: Peak, table: Table, gate: Gate, spread: float = 0) -> tuple[Peak, Sequence[Cause]]:
    """Count the live pairs near the peak, and take the looks that they allow.

    Where the arms are different pods, a loss must also clear their `spread`, in percent.
    """
    if peak.concurrency is None:
        return peak, ()
    near = table[table.concurrency >= NEAR_PEAK * peak.concurrency]
    peak = peak.replace(pairs=len(near))
    while size := due_look(gate, len(near), peak.live.pairs if peak.live else 0):
        judgement = _judge(near[:size], -gate.allowed_loss_percent, gate.alpha, spread)
        peak = peak.replace(live=judgement.look)
        if judgement.harms:
            return peak, judgement.harms
    return peak, ()


def with_no_day(look: Look, table: Table, peak: Peak, gate: Gate) -> Look:
    """A gain that is gone at the batch cap may be gone in the hours that no pod has seen.

    So where a replay merely breaks even, a gain counts in proportion to the load that showed it.
    """
    replay, gain, least = peak.replay, look.gain, gate.min_gain_percent
    if not (replay and replay.gain and gain) or {look.verdict, replay.verdict} != {Verdict.PASS}:
        return look
    busy, load = _BUSY_SHARE * (peak.concurrency or 0), look.concurrency or 0
    needed = least * busy / max(goodput.usual_batch(table), load, 1)
    if replay.gain.lower > least or gain.lower > needed:
        return look
    doubt = (
        f"the gain of {gain} is not surely above {needed:+.0f}%, which so light a load needs "
        "until a pod has served for a day, since a full batch gains nothing; "
        "set gate.peakConcurrency if the load stays light"
    )
    awaited = awaited_load(load, busy) if gain.estimate <= needed else None
    return look.replace(verdict=Verdict.INSUFFICIENT, message=doubt, awaited=awaited)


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
        least = NEAR_PEAK * peak.concurrency
        live = f"{peak.pairs} of {gate.looks[0]} pairs ran at a concurrency of {least:.3g} or more"
    advice = None if gate.peak_concurrency else "set gate.peakConcurrency if the peak is lower"
    return "harm at peak load is not ruled out: " + "; ".join(
        filter(None, (replayed, live, advice))
    )


def wants_pairs(peak: Peak, gate: Gate) -> bool:
    looks_left = peak.live is None or peak.live.pairs < gate.looks[-1]
    return peak.concurrency is not None and looks_left and not assurance(peak)


def _judge(table: Table, floor: float, alpha: float, spread: float = 0) -> Judgement:
    if (gain := goodput.gain(table, alpha)) is None:
        return Judgement(look_at(table, Verdict.UNAVAILABLE, "goodput could not be measured"))
    verdict, message, harms = Verdict.PASS, f"goodput {gain}", []
    if gain.lower <= floor:
        verdict, message = Verdict.INSUFFICIENT, f"{message} is not surely above {floor:+g}%"
    if gain.upper < min(floor, 0) - spread:
        verdict, why = Verdict.FAIL, f"speculation lowers goodput at peak load: {gain}"
        harms = [OperatorReason.GOODPUT_BELOW_BASELINE_AT_PEAK.cause(why, gain.upper, floor)]
    return Judgement(look_at(table, verdict, message).replace(gain=gain), harms)
