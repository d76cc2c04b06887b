"""When a pod takes requests, and the rung that this comes to. Pure logic.

An engine that speculates cannot stop, so its pod leaves the traffic instead, by going unready. In
a canary it takes turns: a full share of the load for as long as its allowance lasts, then none.
"""

from specrelease_api.control import Grant, Mode
from specrelease_api.ladder import Rung, lowest
from specrelease_pod.governor.blocks import HEADROOM

LAG_SECONDS = 2.0
"""For a probe to fail and proxies to hear of it."""


def takes_requests(
    grant: Grant, goal: Rung, *, in_turn: bool, spent: float, washout_seconds: float
) -> bool:
    """`spent` includes what the open requests will still output."""
    if goal is not Rung.ENABLED or grant.mode not in (Mode.BLOCKS, Mode.ON):
        return False
    if grant.mode is Mode.ON:
        return True
    if grant.replay or not grant.pod_tokens_per_second:
        return False
    # Blocks keep to the clock, so a turn needs the length of two to be sure of one.
    needed = LAG_SECONDS if in_turn else 2 * (LAG_SECONDS + grant.block_seconds) + washout_seconds
    return grant.allowance - spent >= HEADROOM * grant.pod_tokens_per_second * needed


def rung_of(goal: Rung, *, speculative: bool, quiet: bool) -> Rung:
    """A pod that speculates is UNLOADED only when it is gone."""
    if not speculative:
        return lowest(goal, Rung.TARGET_ONLY)
    if goal is Rung.ENABLED:
        return goal
    return Rung.PROPOSER_QUIESCED if quiet else Rung.DRAINING
