"""Blocks on replayed traffic: the agent's own requests, under permits of their own."""

import sys
import time

from specrelease_api.control import Grant, Mode, Report
from specrelease_pod.agent.replies import Reply
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.governor.governor import toss
from specrelease_pod.governor.requests import RequestRecord

_OF_CLIENTS = ("tokens", "speculated_tokens")


class ReplayedBlocks:
    def __init__(self, *, is_sliced: bool) -> None:
        self.exposure = Exposure(
            toss, lambda at: time.time() - time.monotonic() + at, is_sliced=is_sliced
        )
        self._grant = Grant()

    @property
    def has_the_permits(self) -> bool:
        """After promotion, replayed requests run as the clients' do."""
        return self._grant.replay is not None and self._grant.mode is not Mode.ON

    def regrant(self, grant: Grant) -> None:
        """No client receives these tokens, so no exposure bounds them."""
        self._grant = grant
        self.exposure.regrant(grant.replace(allowance=sys.maxsize, holdback_percent=0))

    def count(self, reply: Reply) -> None:
        self.exposure.record_request(ended_now(reply))
        self.exposure.trial.counts["replayed_requests"] += reply.served

    def measured(self, report: Report) -> Report:
        """What clients sent and received stays as it was; the measurements are the replay's."""
        if self._grant.replay is None:
            return report
        trial = self.exposure.trial
        meter = trial.meter.replace(**{name: getattr(report.meter, name) for name in _OF_CLIENTS})
        return report.replace(meter=meter, pairs=(*report.pairs, *trial.pop_pairs()))


def ended_now(reply: Reply) -> RequestRecord:
    """A reply's times are on the wall clock, and the governor's are not."""
    now = time.monotonic()
    return RequestRecord(reply.ending.outcome, now - (reply.ended - reply.arrived), now)
