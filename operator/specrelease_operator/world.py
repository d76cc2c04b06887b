"""A snapshot of one release and its pods: all that a decision may depend on."""

import math
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from specrelease_api.agent import AgentReport
from specrelease_api.blocks import Pair
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import SealResult
from specrelease_api.control import Report
from specrelease_api.holds import LONGEST_REASON, Hold
from specrelease_api.ladder import Rung, highest
from specrelease_api.ledger import Descent, ReleaseLedger
from specrelease_api.names import APPLIED_BY, FORGET, RETRY
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec, Template
from specrelease_api.status import Latch, ReleaseStatus, Revision
from specrelease_api.wire import Value

_LIFTING = (RETRY, FORGET)


class SealRecord(Value):
    """Kept with a revision's seal: what status has no room for, and what must outlast status."""

    standing: Revision
    descent: Descent | None = None
    """Its last, if that has finished."""
    template: Template | None = None
    drafter_template: Template | None = None
    attempt: int = 0
    """The release's, like the failure epoch, when this revision was last in `spec`."""
    failure_epoch: int = 0

    @classmethod
    def of(cls, revision: Revision, ledger: ReleaseLedger, /, **rest: Any) -> Self:
        """Without what changes from pass to pass."""
        standing = revision.replace(state=None, holdback=None, suspension=None)
        descent = ledger.of(revision.name).descent
        finished = descent if descent and descent.finished else None
        return cls(**rest | {"standing": standing, "descent": finished})


@dataclass(frozen=True)
class Pod:
    name: str
    revision: str
    created_at: datetime
    running: bool
    ready: bool
    stopping: bool = False
    unready_since: datetime | None = None
    problem: str | None = None
    """Why Kubernetes cannot run it."""
    loading_seconds: float = 0
    """Above 0 while it loads its models: how long its start-up probe allows for that."""
    listens_since: datetime | None = None
    unreachable: str | None = None
    """How dialling its control port fails."""
    unreachable_seconds: float = 0
    report: Report | None = None
    """None while its control port is not connected."""
    dialled_seconds: float = math.inf
    """How long this operator has been listening for it, which is short after a restart."""
    address: str = ""
    speculative: bool = False
    """Whether it always speculates, as some do under the Restart control."""
    restart_mark: str | None = None
    """Its revision's `restarted_at` when it was made, as written in its template."""

    @property
    def withheld(self) -> bool:
        """Whether such a pod is well, and unready only to keep requests from it."""
        agent = self.report.agent if self.report else None
        return agent is not None and agent.withheld and not self.stopping

    @property
    def is_between_turns(self) -> bool:
        """Likewise, or it has only just been let in."""
        loaded = self.report is not None and self.report.agent is not None
        return self.speculative and loaded and not (self.ready or self.stopping)

    @property
    def drafter_rung(self) -> Rung:
        """Of a remote drafter: what it reports, or else the most that it may be doing."""
        silent = Rung.TARGET_ONLY if self.running else Rung.UNLOADED
        return self.report.rung if self.report else silent

    @property
    def is_unschedulable(self) -> bool:
        return not self.stopping and (self.problem or "").startswith("Unschedulable")

    @property
    def serves(self) -> bool:
        return self.ready and not self.stopping


@dataclass(frozen=True)
class Deployment:
    """A revision's workload, or its two under the Restart control."""

    replicas: int
    rolling: bool = False
    """Whether it is still replacing pods after an edit of the template."""
    problem: str | None = None
    problem_since: datetime | None = None
    speculating: int = 0
    """Those of its replicas that always speculate."""
    has_other_key: bool = False
    """Whether its pods were started under another control key than this operator's."""

    @property
    def is_over_quota(self) -> bool:
        return "exceeded quota" in (self.problem or "")


@dataclass(frozen=True)
class SealJob:
    waiting_since: datetime | None = None
    """Set until its pod has started."""
    problem: str | None = None
    result: SealResult | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True)
class QueryResult:
    """Prometheus's answer to one query: a value, or why there is none."""

    time: datetime
    value: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Split:
    """The share of requests that an HTTPRoute sends to one revision's pods alone."""

    revision: str
    percent: float


@dataclass(frozen=True)
class Route:
    name: str
    problem: str | None = None
    has_candidate: bool = False
    percent: float = 0
    least_percent: float = 0
    """The smallest share above 0 that its weights can express."""
    warning: str | None = None


@dataclass(frozen=True)
class World:
    name: str
    generation: int
    spec: ReleaseSpec
    status: ReleaseStatus
    in_spec: Revision
    """Its name and digests alone."""
    namespace: str = "default"
    uid: str | None = None
    operator: str | None = None
    annotations: dict[str, str] = field(default_factory=dict)
    rollback_follows_edit: bool = False
    """Whether the rollback annotation was written apart from the bundle in `spec`, and later."""
    holds: tuple[Hold, ...] = ()
    """Those that cover it, in force or not."""
    vouches: bool = False
    """Whether the API server has checked the names in annotations, and who may approve."""
    latches: tuple[Latch, ...] = ()
    """Those that have an object of their own."""
    records: dict[str, SealRecord] = field(default_factory=dict)
    seals: dict[str, Bundle] = field(default_factory=dict)
    """Sealed bundles, by revision."""
    seal_job: SealJob | None = None
    """The Job for the revision in `spec`."""
    receipts: tuple[tuple[str, Receipt], ...] = ()
    """Each with the key that it is kept under."""
    evidence: dict[str, Receipt | None] = field(default_factory=dict)
    """Receipts that came with the release, by their ConfigMap's name. None is unreadable."""
    deployments: dict[str, Deployment] = field(default_factory=dict)
    pods: tuple[Pod, ...] = ()
    drafters: tuple[Pod, ...] = ()
    drafter_deployments: dict[str, Deployment] = field(default_factory=dict)
    has_service: bool = False
    selected: str | None = None
    """The only revision that the Service selects, unless it selects them all."""
    route: Route | None = None
    split: Split | None = None
    readings: dict[str, QueryResult] = field(default_factory=dict)
    """By query."""
    pairs: dict[str, tuple[Pair, ...]] = field(default_factory=dict)
    """By trial, in the order in which they ended."""
    refusals: tuple[str, ...] = ()
    """Why objects that the last plan wanted could not be written."""
    can_store_seals: bool = True

    @property
    def revision(self) -> str:
        """The name of the revision in `spec`."""
        return self.in_spec.name

    @property
    def has_own_status(self) -> bool:
        return self.status.attempt is not None and self.status.uid in (None, self.uid)

    @property
    def applied_by(self) -> str | None:
        return (self.annotations.get(APPLIED_BY, "")[:LONGEST_REASON] * self.vouches) or None

    @property
    def behind_service(self) -> list[Pod]:
        """The ready pods that requests can reach."""
        routed = self.split.revision if self.split else None
        return [
            it
            for it in self.pods
            if it.serves and (self.selected in (None, it.revision) or it.revision == routed)
        ]

    @property
    def may_lift_latches(self) -> bool:
        return any(command in self.annotations for command in _LIFTING)

    def with_no_news_to_store(self, refusals: tuple[str, ...]) -> "World":
        """Without the seal and receipts that could not be stored, so nothing rests on them."""
        pods = tuple(
            replace(
                pod,
                report=pod.report and pod.report.replace(receipt=None, agent=_unprobed(pod.report)),
            )
            for pod in self.pods
        )
        job = self.seal_job and SealJob()
        return replace(self, seal_job=job, pods=pods, refusals=refusals, can_store_seals=False)

    def with_no_latch_to_lift(self) -> "World":
        """Such a command waits, for as long as a latch's object cannot be deleted."""
        return replace(
            self, annotations={k: v for k, v in self.annotations.items() if k not in _LIFTING}
        )

    @property
    def out_of_reach(self) -> list[str]:
        """The revisions whose pods were started under another control key."""
        deployments = self.deployments.items()
        return sorted(name for name, it in deployments if it.has_other_key and it.replicas)

    def pods_of(self, revision: str) -> list[Pod]:
        return [pod for pod in self.pods if pod.revision == revision]

    def drafters_of(self, revision: str) -> list[Pod]:
        return [pod for pod in self.drafters if pod.revision == revision]

    def drafter_rung(self, revision: str) -> Rung:
        return highest(Rung.UNLOADED, *(pod.drafter_rung for pod in self.drafters_of(revision)))

    def replicas_of(self, revision: str) -> int:
        return self.deployments[revision].replicas if revision in self.deployments else 0

    def lacks_room(self, revision: str) -> bool:
        """On the nodes, or in the namespace's quota."""
        is_over_quota = self.deployments.get(revision, Deployment(0)).is_over_quota
        return is_over_quota or any(pod.is_unschedulable for pod in self.pods_of(revision))

    def serving(self, revision: str) -> int:
        """Ready pods, less those that a scale-down is about to take."""
        return min(sum(pod.serves for pod in self.pods_of(revision)), self.replicas_of(revision))


def known_revisions(
    status: ReleaseStatus, records: dict[str, SealRecord], seals: dict[str, Bundle]
) -> list[Revision]:
    """All whose names are taken."""
    bare = (name for name in seals if name not in records)
    known = {name: Revision(name=name, release_id=release_id(seals[name])) for name in bare}
    known |= {name: record.standing for name, record in records.items()}
    known |= {it.name: it for it in status.revisions if it.bundle or it.name not in known}
    return list(known.values())


def by_age(pods: list[Pod]) -> list[Pod]:
    return sorted(pods, key=lambda pod: (pod.created_at, pod.name))


def _unprobed(report: Report) -> AgentReport | None:
    return report.agent and report.agent.replace(probe=None)
