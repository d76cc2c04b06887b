"""One WebSocket to each pod of a release: directives down, reports up."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from pydantic import ValidationError
from pydantic_core import from_json
from yarl import URL

from specrelease_api.blocks import MOST_PAIRS, Pair
from specrelease_api.control import CONTROL_PATH, HEARTBEAT_SECONDS, Directive, Mode, Report
from specrelease_api.ladder import Rung, highest
from specrelease_api.pod import CONTROL_PORT
from specrelease_api.wire import within_limits
from specrelease_operator.credentials import Credentials
from specrelease_operator.stop import Stop

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS
_MOST_HALVES = 8 * MOST_PAIRS
_SEND_SECONDS = 2
_REDIAL_SECONDS = (0.1, 2.0)
_MOST_REPORT_BYTES = 1 << 21
_MOST_REPORTS_A_SECOND = 20
_BURST_SECONDS = 4
_UNEVENTFUL = {
    "meter",
    "open_streams",
    "pairs",
    "last_speculative_round",
    "controller_decision_id",
    "controller_decision",
}

# Shared by all links, so that it keeps rising when a link is made again.
_sequence = itertools.count(1)


@dataclass(frozen=True)
class Peer:
    address: str
    revision: str | None = None
    """What the stop knows it by. None for a drafter, which goes down only after its targets."""
    is_first_generation: bool = False
    """Only such a pod is ever dialled in plain text, with a token."""


class Link:
    """Dials one pod for as long as it exists."""

    def __init__(self, links: "Links", pod: str, peer: Peer) -> None:
        self.peer = peer
        self.made_at = time.monotonic()
        self.report: Report | None = None
        self.failure: tuple[str, float] | None = None
        """How the last dial failed, and since when all have."""
        self.has_been_directed = False
        """By a plan, on this connection."""
        self._links = links
        self._pod = pod
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._sent: Directive | None = None
        self._sent_at = 0.0
        self._task = asyncio.create_task(self._keep_dialling())

    async def send(self, directive: Directive, term: int) -> None:
        """A directive that is lost here is sent again by the next plan."""
        if (ceiling := self._ceiling(directive)).is_below(directive.rung):
            directive = directive.replace(rung=ceiling).only_lowering()
        ttl = directive.grant.expires_in
        stale = ttl is not None and time.monotonic() - self._sent_at > ttl / 6
        obeyed = self.report is not None and self.report.rung is directive.rung
        if self._socket is None or (directive == self._sent and obeyed and not stale):
            return
        numbered = directive.replace(term=term, sequence=next(_sequence))
        if drafters := directive.drafters:
            key = self._links.credentials.drafter_key(
                directive.release_id, is_first_generation=self.peer.is_first_generation
            )
            numbered = numbered.replace(drafters=drafters.replace(key=key))
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                await self._socket.send_str(numbered.model_dump_json(exclude_none=True))
        except (OSError, aiohttp.ClientError) as error:
            log.warning("cannot direct pod %s: %r", self._pod, error)
        else:
            self._sent, self._sent_at = directive, time.monotonic()
            self.has_been_directed |= directive.seen is not None

    async def obey_stop(self) -> None:
        if (report := self.report) is None:
            return
        last = self._sent or Directive(release_id="", rung=report.rung, stamp=report.stamp)
        if (ceiling := self._ceiling(last)).is_below(highest(report.rung, last.rung)):
            lowering = Directive(release_id=report.release_id, rung=ceiling, stamp=last.stamp)
            await self.send(lowering, self._links.term)

    def _ceiling(self, directive: Directive) -> Rung:
        """A stock engine's pod stops by leaving the traffic, which only a canary's may at once."""
        is_needed = self.report and self.report.agent and directive.grant.mode is not Mode.BLOCKS
        is_exempt = is_needed or self.peer.revision is None
        return Rung.ENABLED if is_exempt else self._links.stop.of(self.peer.revision or "")

    def close(self) -> None:
        self._task.cancel()

    async def _keep_dialling(self) -> None:
        delay, longest = _REDIAL_SECONDS
        while True:
            try:
                await self._listen()
            except aiohttp.ClientSSLError as error:
                self._fail("something answers in its place")
                log.warning("pod %s does not prove its key: %s", self._pod, error)
                delay = longest
            except (aiohttp.WSServerHandshakeError, ValueError) as error:
                self._fail("something answers in its place")
                # A ValidationError's own words would quote the report.
                why = error.errors()[0]["type"] if isinstance(error, ValidationError) else error
                log.warning("pod %s does not speak the control protocol: %s", self._pod, why)
                delay = longest
            except (OSError, aiohttp.ClientError) as error:  # It is starting, stopping or cut off.
                is_silent = isinstance(error, TimeoutError)
                self._fail("nothing answers" if is_silent else "the connection is refused or cut")
            except Exception:
                log.exception("the link to pod %s broke, and is made again", self._pod)
                delay = longest
            self._socket, self._sent, self.has_been_directed = None, None, False
            if self.report is not None:
                self.report, delay = None, _REDIAL_SECONDS[0]
                self._links.wake()
            await asyncio.sleep(delay)
            delay = min(delay * 1.3, longest)

    def _fail(self, how: str) -> None:
        self.failure = how, self.failure[1] if self.failure else time.monotonic()

    async def _listen(self) -> None:
        credentials, is_plain = self._links.credentials, self.peer.is_first_generation
        scheme = "http" if is_plain else "https"
        url = URL.build(scheme=scheme, host=self.peer.address, port=CONTROL_PORT, path=CONTROL_PATH)
        async with self._links.session.ws_connect(
            url,
            headers={"Authorization": f"Bearer {credentials.token}"} if is_plain else None,
            ssl=is_plain or credentials.tls,
            server_hostname=None if is_plain else self._pod,
            max_msg_size=_MOST_REPORT_BYTES,
            timeout=aiohttp.ClientWSTimeout(ws_receive=_SILENCE_SECONDS, ws_close=1),
        ) as self._socket:
            if not (is_plain or self._socket.get_extra_info("ssl_object")):
                raise ValueError("it redirects to plain text")
            self.failure, last, credit_at = None, None, 0.0
            async for message in self._socket:
                # An idle pod's heartbeats are all alike.
                if message.type is aiohttp.WSMsgType.TEXT and message.data != last:
                    self._receive(read_report(last := message.data))
                    await self.obey_stop()
                # A pod that floods is read slowly, and takes no time from other releases.
                now = time.monotonic()
                credit_at = max(credit_at, now - _BURST_SECONDS) + 1 / _MOST_REPORTS_A_SECOND
                if credit_at > now:
                    await asyncio.sleep(credit_at - now)

    def _receive(self, report: Report) -> None:
        before, self.report = self.report, report
        self._links.keep_pairs(report, self._pod)
        held_back = any(pair.holdback for pair in report.pairs)
        if before is None or held_back or _state(before) != _state(report):
            self._links.wake()


class Links:
    """The links of one release, and the pairs of blocks that they have carried."""

    def __init__(
        self, session: aiohttp.ClientSession, credentials: Credentials, wake: Callable[[], None]
    ):
        self.session = session
        self.credentials = credentials
        self.wake = wake
        self.stop, self.term = Stop(), 0
        self.by_pod: dict[str, Link] = {}
        self._pairs: dict[str, dict[tuple[float, str], Pair]] = {}

    async def hold(self, stop: Stop, term: int) -> None:
        """Lowers the pods now, and keeps any directive from raising them above that."""
        self.stop, self.term = stop, term
        await asyncio.gather(*(link.obey_stop() for link in self.by_pod.values()))

    def follow(self, peers: dict[str, Peer]) -> None:
        """Keep a link to exactly these pods."""
        for pod, link in list(self.by_pod.items()):
            if peers.get(pod) != link.peer:
                self.by_pod.pop(pod).close()
        for pod in peers.keys() - self.by_pod.keys():
            self.by_pod[pod] = Link(self, pod, peers[pod])

    def keep_pairs(self, report: Report, pod: str) -> None:
        """A pod repeats its pairs on each new connection; they outlive the pod here."""
        for pair in report.pairs:
            if (name := report.release_id if pair.holdback else report.meter.trial) is None:
                continue
            kept = self._pairs.setdefault(name, {})
            kept[pair.ended_at, report.boot_id] = pair.replace(pod=pod) if pair.holdback else pair
            if report.agent:
                _drop_unmatched(kept)
            elif len(kept) > MOST_PAIRS:
                # A trial's looks read its first pairs, and the holdback reads its latest.
                del kept[min(kept) if pair.holdback else max(kept)]

    def pairs(self) -> dict[str, tuple[Pair, ...]]:
        """By trial, and the holdbacks' by release ID."""
        return {
            trial: tuple(kept[key] for key in sorted(kept)) for trial, kept in self._pairs.items()
        }

    def forget_other_trials(self, trial: str | None) -> None:
        wanted = {trial, *(link.report.release_id for link in self.by_pod.values() if link.report)}
        self._pairs = {name: kept for name, kept in self._pairs.items() if name in wanted}


def read_report(text: str) -> Report:
    return Report.model_validate(within_limits(from_json(text)))


def _drop_unmatched(halves: dict[tuple[float, str], Pair]) -> None:
    """Agents report halves of pairs. Most are of a baseline, from between the canary's turns."""
    if len(halves) > _MOST_HALVES:
        matched = {end for (end, _), half in halves.items() if half.speculative.seconds}
        del halves[min((key for key in halves if key[0] not in matched), default=max(halves))]


def _state(report: Report) -> dict[str, object]:
    return {name: value for name, value in vars(report).items() if name not in _UNEVENTFUL}
