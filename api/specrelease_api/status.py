"""A release's status: what people read. What only the operator needs is in its ledger."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema, model_validator

from specrelease_api.adapters import AdapterStatus
from specrelease_api.checks import CheckStatus
from specrelease_api.compatibility import Flaw
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.findings import HoldbackReport, KeptReport, Saved, StageReport
from specrelease_api.holds import Hold
from specrelease_api.ladder import Cause, Rung
from specrelease_api.ledger import ReleaseLedger
from specrelease_api.migration import with_ledger
from specrelease_api.wire import Value

_OPAQUE = WithJsonSchema({"type": "object", "additionalProperties": True})


class Phase(StrEnum):
    PENDING = "Pending"
    CERTIFYING = "Certifying"
    CANARY = "Canary"
    PROMOTED = "Promoted"
    DISABLED = "Disabled"
    ROLLED_BACK = "RolledBack"
    REJECTED = "Rejected"


class Condition(Value):
    """One of Ready, Compatible, Promoted, Reconciling and Stalled, or Limited on a stock engine."""

    type: str
    """The condition's name."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in CamelCase."""
    message: str
    """Why, in words."""
    observed_generation: int
    """The generation of the spec that it describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class AttemptProgress(Value):
    """The current attempt."""

    revision: str
    """The revision in `spec`."""
    rules: str
    """A digest of the stages and the gate that the attempt is judged by."""
    sealing_trouble: str | None = None
    """Why the sealing Job last failed to answer."""
    sealing_trouble_since: datetime | None = None
    """When it first did."""
    cluster_is_full: bool = False
    """Whether a candidate's pod found no room, so that serving pods make way for it."""
    skip_stages: bool = False
    """Whether a person asked for promotion."""
    inconclusive: bool | None = None
    """Set once the candidate has left the traffic because it could not be judged."""
    awaits_approval: str | None = None
    """The stage that waits for a person, or Promotion."""
    approved: str | None = None
    """The furthest such step that a person has approved."""
    stages: tuple[StageReport, ...] = ()
    """The stages entered so far; the last is the current one."""
    checks: tuple[CheckStatus, ...] = ()
    """What Prometheus last answered."""


class Suspension(Value):
    """A disable of all of a revision's pods that lifts by itself."""

    rung: Rung
    """The highest state that they may be at."""
    cause: Cause
    count: int
    """How many suspensions have come in a row, with this one."""
    until: datetime
    """When it lifts."""


class Revision(Value):
    """One bundle that this release has been given, with the pod settings that it runs under."""

    name: str
    """A digest of both."""
    bundle: str | None = None
    """A digest of the bundle as written. Unset means that `name` is."""
    template: str | None = None
    """A digest of what can alter serving in `spec.template`, if anything there can."""
    release_id: str | None = None
    """A digest of the sealed bundle."""
    parent_release_id: str | None = None
    """The bundle's own parent, or else the release that served when it was sealed."""
    state: Rung | None = None
    """The highest state that any of its pods is at."""
    faults: tuple[Flaw, ...] = ()
    """Why it was rejected."""
    promoted_by: Literal["Gate", "Hand"] | None = None
    """Set while it may speculate without limit."""
    succession: int | None = None
    """The order in which revisions took over the Service. Unset once an earlier one is back."""
    took_over_at: datetime | None = None
    """When it last did."""
    restarted_at: datetime | None = None
    """When its pods were last asked to be replaced."""
    holdback: HoldbackReport | None = None
    suspension: Suspension | None = None
    """The latest one, which may have lifted."""

    @property
    def template_name(self) -> str:
        return self.template or "none"

    def is_twin_of(self, other: "Revision") -> bool:
        """Whether both run the same, however they were spelt."""
        is_same_seal = self.release_id is not None and self.release_id == other.release_id
        return self.name == other.name or (is_same_seal and self.template == other.template)


class Latch(Value):
    """Holds a bundle down until a person lifts it."""

    release_id: str | None = None
    """The sealed bundle that is held. Unset until it is sealed."""
    revision: str
    """The revision that had it."""
    bundles: tuple[str, ...] = ()
    """Digests of the bundle as it has been written, which is held however it is sealed again.
    None at all means that `revision` is the one."""
    only_template: str | None = None
    """Set if the bundle was promoted under another template: the one under which it is held."""
    was_candidate: bool | None = None
    """Set if another revision served at the time. It then takes no traffic in any state."""
    rung: Rung
    """The highest state that it may be at."""
    cause: Cause
    time: datetime
    """When it was set."""

    @property
    def key(self) -> str:
        """No two of a release's latches share it."""
        return f"{self.release_id or self.revision} {self.only_template or ''}"

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.bundles or (self.revision,)

    def holds(self, revision: Revision) -> bool:
        if revision.bundle is None and revision.name == self.revision:
            return True
        if self.only_template not in (None, revision.template_name):
            return False
        is_same_seal = self.release_id is not None and self.release_id == revision.release_id
        return is_same_seal or (revision.bundle or revision.name) in self.spellings


class RevisionSummary(Value):
    """A revision at a glance."""

    revision: str
    """The revision's name."""
    release_id: str | None = None
    """A digest of the sealed bundle."""
    state: Rung | None = None
    """Its state."""
    pods: int
    """Its pods that are not stopping."""
    ready_pods: int
    """Those of them that can serve."""


class RouteStatus(Value):
    """The HTTPRoute whose weights the operator sets."""

    name: str
    """The route's name."""
    weight: float
    """The candidate's percent of the release's requests, as the route has it now."""
    warning: str | None = None
    """What may fail requests: a backend that a gateway cannot resolve, or a missing timeout."""


class Command(Value):
    """An annotation that was acted on."""

    annotation: str
    """Its key."""
    value: str
    """Its value."""
    revision: str
    """The revision that was in `spec`."""
    time: datetime
    """When it was taken."""
    accepted: bool
    """Whether it was carried out."""
    message: str
    """What came of it."""
    by: str | None = None
    """Who gave it, where the API server vouches for the name."""
    reason: str | None = None
    """Why, in their words."""
    removed: bool = False
    """Whether the annotation is known to have been removed since."""


class ReleaseStatus(Value):
    """What the pods have confirmed, never what was only asked of them."""

    observed_generation: int = -1
    """The generation of the spec that this describes."""
    uid: str | None = None
    """Of the object that this describes. A status restored from a backup has another."""
    operator: str | None = None
    """The namespace and name of the Lease that the operator renews for as long as it runs."""
    phase: Phase | None = None
    """Where the revision in `spec` stands. Pending: a Job checks and seals the bundle. Rejected: a
    compatibility check failed, and whatever served goes on. Certifying: a pod compares output with
    and without speculation. Canary: it is in `stage`. Promoted: it takes over the Service.
    Disabled: it is latched above PRIOR_RELEASE, or on its way there. RolledBack: it is latched, and
    the prior release serves."""
    state: Rung | None = None
    """Its state on the ladder, once every pod has confirmed it. ENABLED: speculative rounds may
    run. DRAINING: no new one starts. TARGET_ONLY: every request goes on at K=0. PROPOSER_QUIESCED:
    the proposer has no work. UNLOADED: its memory is freed. PRIOR_RELEASE: new requests reach the
    previous promoted revision."""
    stage: str | None = None
    """Its stage."""
    attempt: int | None = None
    """The number that the retry and promote annotations must name."""
    release_id: str | None = None
    """Its release ID."""
    message: str | None = None
    """What is happening, or what is being waited for."""
    replicas: int = 0
    """The pods that take the release's traffic, or are starting to, without the surge."""
    selector: str | None = None
    """Their labels, for an autoscaler."""
    serving: str | None = None
    """Each revision behind the Service, with its ready pods and all its pods."""
    held_by: tuple[Annotated[Hold, _OPAQUE], ...] = ()
    """The Holds in force, each with its `name`, and the fields of `spec` that do the same."""
    stable: RevisionSummary | None = None
    """The promoted revision that serves."""
    candidate: RevisionSummary | None = None
    """The revision in `spec`, unless it is the stable one."""
    prior: RevisionSummary | None = None
    """The revision that a rollback of the stable one would reach."""
    saved: Saved | None = None
    route: RouteStatus | None = None
    adapters: tuple[AdapterStatus, ...] | None = None
    """For the revision in `spec`, on a vLLM that is switched live: each adapter that has had
    drafts."""
    conditions: tuple[Condition, ...] = Field(
        (),
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready: the Service has a ready pod, or `replicas` is 0. Compatible: it is sealed and no
    compatibility check has failed. Promoted: the revision in `spec` is promoted and serves alone.
    Reconciling: `spec` is not yet what serves, with the reason PodsChanging, Paused, Frozen,
    AwaitingApproval or the phase. Stalled: a person is needed, as for a rejection, a latch, a stop,
    an inconclusive stage or a stuck pod. Limited: only on a stock engine, with what is weaker
    there."""
    commands: tuple[Command, ...] = ()
    """The latest annotations, oldest first."""
    progress: AttemptProgress | None = None
    reports: tuple[KeptReport, ...] = ()
    """The last 20 stages that ended, of any attempt, oldest first."""
    revisions: tuple[Revision, ...] = ()
    """The revisions that are retained."""
    latches: tuple[Latch, ...] = ()
    """The bundles that are held down. Each is also a Latch, which outlives the release."""
    unwritten_events: tuple[Annotated[DisableEventSpec, _OPAQUE], ...] = ()
    """DisableEvents that are decided on, and are written next."""
    failure_epoch: int | None = None
    """Counts the rollbacks and other disables of a whole revision."""
    ledger: Annotated[ReleaseLedger, _OPAQUE] = ReleaseLedger()
    """The operator's own bookkeeping. Its form may change in any version."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return with_ledger(stored) if isinstance(stored, dict) else stored

    def holds(self, condition: str) -> Condition | None:
        """The condition, if it is True."""
        return next(
            (it for it in self.conditions if (it.type, it.status) == (condition, "True")), None
        )

    @property
    def are_pods_changing(self) -> bool:
        """Also while it is Stalled, when Reconciling is False."""
        return any(
            (it.type, it.reason) == ("Reconciling", "PodsChanging") for it in self.conditions
        )

    def is_true(self, condition: str) -> bool | None:
        """None if it is absent."""
        return next((it.status == "True" for it in self.conditions if it.type == condition), None)

    def revision(self, name: str) -> Revision | None:
        return next((it for it in self.revisions if it.name == name), None)
