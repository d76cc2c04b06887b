"""The demo's steps. Each does what a user would, checks the outcome, and keeps its figures."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from hack.support import ROOT
from hack.support.kubectl import Kubectl, StepFailed, is_stuck, wait_for
from hack.support.traffic import Ask, Traffic
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Rung, steps_down
from specrelease_api.names import PROMOTE, RELEASE_LABEL, ROLLBACK
from specrelease_api.status import Phase, ReleaseStatus
from specrelease_sandbox.cluster import Sandbox

NAME = "chat"
_CLIENTS = 2
_LONG_STREAMS = 3
_LONG_STREAM_TOKENS = 900
_REPEAT_SECONDS = 8


def require(fact: object, otherwise: str) -> None:
    if not fact:
        raise StepFailed(otherwise)


@dataclass
class Story:
    sandbox: Sandbox
    say: Callable[[str], None]
    figures: dict[str, str] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=lambda: Traffic("", NAME))
    patience_seconds: float = 400
    _shown: tuple[object, float] = (None, 0)

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self.sandbox.env())

    def steps(self) -> dict[str, Callable[[], object]]:
        return {
            "A draft with another tokenizer is rejected before any weights load": (
                self.reject_a_mismatched_draft
            ),
            "A good bundle is promoted on measured evidence": self.promote_on_evidence,
            "A slower bundle is disabled by itself": self.disable_a_slower_bundle,
            "One annotation rolls a bundle back while streams are open": (
                self.roll_back_under_open_streams
            ),
        }

    def reject_a_mismatched_draft(self) -> ReleaseStatus:
        self._run("apply", "-f", "hack/demo/releases/mismatched.yaml")
        status = self._follow(lambda s: s.phase is not Phase.PENDING)
        require(status.phase is Phase.REJECTED, "the mismatched draft was not rejected")
        require(not self.kubectl.parts("deployments", NAME), "a pod was started to load weights")
        return status

    def promote_on_evidence(self, file: str = "examples/cpu.yaml") -> ReleaseStatus:
        self._run("apply", "-f", file)
        self._follow(lambda s: s.holds("Ready"))
        self.traffic.url = self.sandbox.url(NAME)
        wait_for("the proxy to find the pod", lambda: not self.traffic.ask(Ask(0, 1)).error)
        self.say(f"{_CLIENTS} streaming clients start at {self.traffic.url}")
        self.traffic.start_clients(_CLIENTS)
        status = self._follow(lambda s: s.holds("Promoted") or s.holds("Stalled"))
        require(status.phase is Phase.PROMOTED, f"it was not promoted: {status.message}")
        for stage in status.progress.stages if status.progress else ():
            self.figures[f"Stage {stage.name}"] = f"{stage.message}; exposure {stage.exposure:.0f}%"
        return status

    def disable_a_slower_bundle(
        self, file: str = "hack/demo/releases/slower.yaml"
    ) -> list[DisableEventSpec]:
        self._run("apply", "-f", file)
        status = self._follow(
            lambda s: s.phase in (Phase.ROLLED_BACK, Phase.PROMOTED) or is_stuck(s)
        )
        require(status.phase is Phase.ROLLED_BACK, f"it was not disabled: {status.message}")
        events = self.kubectl.disable_events(NAME, status.release_id)
        self._run("get", "disableevents", "-l", f"{RELEASE_LABEL}={NAME}")
        self.say(events[0].model_dump_json(indent=2, exclude_none=True))
        self.figures["The slower bundle"] = f"disabled by itself: {events[0].message}"
        return events

    def roll_back_under_open_streams(self) -> list[DisableEventSpec]:
        self._run("apply", "-f", "hack/demo/releases/deeper.yaml")
        attempt = self._follow(lambda s: s.release_id).attempt
        self._run("annotate", "specrel", NAME, f"{PROMOTE}={attempt}")
        status = self._follow(lambda s: s.holds("Promoted") and s.state is Rung.ENABLED)
        wait_for("the proxy to drop the old pod", lambda: self._is_served_by(status.release_id))
        streams = self.traffic.open_streams(_LONG_STREAMS, _LONG_STREAM_TOKENS)
        self.say(f"{len(streams)} long streams are open")

        asked = time.time()
        self._run("annotate", "specrel", NAME, f"{ROLLBACK}=true")
        annotated = time.time()
        status = self._follow(lambda s: s.phase is Phase.ROLLED_BACK)
        prior = status.stable.release_id if status.stable else None
        require(self._is_served_by(prior), "new requests do not reach the prior release")
        self.traffic.finish()

        events = self.kubectl.disable_events(NAME, status.release_id)
        walked = [(event.state_before, event.state_after) for event in events]
        require(walked == steps_down(Rung.ENABLED, Rung.PRIOR_RELEASE), f"it walked {walked}")
        unloaded = events[-2].time.timestamp()
        require(
            all(s.accepted and (s.ended_at or 0) > unloaded for s in streams),
            "the long streams did not both speculate and outlast the proposer",
        )
        self._note_times(events, asked, annotated)
        return events

    def compare_with_no_speculation(self) -> None:
        self.say("Running every request again with spec.maxState at UNLOADED")
        self.kubectl.patch(NAME, {"maxState": Rung.UNLOADED})
        self._follow(lambda s: s.stable and s.stable.state is Rung.UNLOADED)
        streams = self.traffic.streams
        asks = list({stream.ask for stream in streams})
        with ThreadPoolExecutor(len(asks)) as pool:
            plain = dict(zip(asks, pool.map(self.traffic.ask, asks), strict=True))
        require(
            all(s.text and not (s.error or s.accepted or s.rejected) for s in plain.values()),
            "the run at K=0 failed, or speculated",
        )
        failed = [stream.error for stream in streams if stream.error]
        equal = sum(stream.text == plain[stream.ask].text for stream in streams)
        speculated = sum(bool(stream.accepted) for stream in streams)  # Ours alone says so.
        drafts = f"{speculated} with accepted drafts, " * bool(speculated)
        self.figures["Streams"] = (
            f"{len(streams)} in all, {drafts}{len(failed)} failed, {equal} equal to the run at K=0"
        )
        require(not failed, f"{len(failed)} requests failed, the first with {failed[:1]}")
        require(equal == len(streams), f"{len(streams) - equal} streams differ from K=0")

    def _note_times(self, events: list[DisableEventSpec], asked: float, annotated: float) -> None:
        unloaded = next(it for it in events if it.state_after is Rung.UNLOADED)
        last_round = unloaded.last_speculative_round_time
        assert last_round is not None
        self.figures["Annotate to last speculative round"] = (
            f"{1000 * (last_round.timestamp() - asked):.0f} ms, "
            f"of which kubectl itself ran for {1000 * (annotated - asked):.0f} ms"
        )
        self.figures["Annotate to each state"] = ", ".join(
            f"{event.state_after} {event.time.timestamp() - asked:.2f} s" for event in events
        )

    def _is_served_by(self, release_id: str | None) -> bool:
        """Several times over, since a proxy takes its backends in turn."""
        return all(self.traffic.ask(Ask(0, 1)).served_by == release_id for _ in range(3))

    def _run(self, *arguments: str) -> None:
        self.say(f"$ kubectl {' '.join(arguments)}")
        placed = (str(ROOT / word) if word.endswith(".yaml") else word for word in arguments)
        self.say(self.kubectl(*placed).rstrip())

    def _follow(self, until: Callable[[ReleaseStatus], object]) -> ReleaseStatus:
        return self.kubectl.follow(NAME, until, self._show, self.patience_seconds)

    def _show(self, status: ReleaseStatus) -> None:
        """Each change of state, and every few seconds in between."""
        state, (before, at) = (
            (status.attempt, status.phase, status.state, status.stage),
            self._shown,
        )
        if state != before or time.monotonic() - at > _REPEAT_SECONDS:
            self._shown = (state, time.monotonic())
            self.say(f"{status.phase:<11}{status.state or '':<19}{status.message}")
