"""The control protocol: directives go down one WebSocket to each pod, and reports come up.

The operator dials, over mutual TLS; a seal of the first generation takes a bearer token in plain
text instead. The Lease's term and a sequence number order directives, which fences a deposed
leader. Only one that echoes the pod's boot ID and count of disables can raise it, so none undoes a
disable that the operator has not stored. A canary's grant lapses without the operator, and a
promoted release's does not.
"""

from enum import StrEnum

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from specrelease_api.agent import AdapterDrafts, AgentReport
from specrelease_api.blocks import Counts, Day, Pace, Pair
from specrelease_api.drafter import Drafters
from specrelease_api.ladder import Cause, Rung, Scope, Trigger
from specrelease_api.latency import Latency
from specrelease_api.receipts import Profile, Receipt
from specrelease_api.triggers import Triggers
from specrelease_api.wire import EpochSeconds, Json, Value

CONTROL_PATH = "/control/v1"
"""The path changes only if a message stops meaning what it did. Until then fields are only added,
each side skips those that it does not know, and PROTOCOL counts the additions that matter."""
PROTOCOL = 3
HEARTBEAT_SECONDS = 1.0
_RESTING_HEARTBEAT_SECONDS = 4.0  # An operator hangs up after 10.
# A pod's count of its own disables, as every image spells it. A release's failure epoch counts
# descents, and is another thing.
POD_COUNT = "failureEpoch"


class Mode(StrEnum):
    """What a pod at ENABLED does with live requests."""

    OFF = "Off"
    SHADOW = "Shadow"
    """Score proposals against the output, and use none of them."""
    BLOCKS = "Blocks"
    """Run pairs of blocks within the allowance, and K=0 between them."""
    ON = "On"


class Replayed(Value):
    workload: str | None = None
    concurrency: PositiveInt = 1


class Grant(Value):
    """What a pod may do while it is at ENABLED."""

    mode: Mode = Mode.OFF
    trial: str | None = None
    """Names one stage of one attempt. A new name zeroes the pod's meter and drops its pairs."""
    allowance: NonNegativeInt = 0
    """The most tokens that this boot may ever output in this trial's speculative blocks."""
    block_seconds: PositiveFloat = 30
    block_decode_times: float = 10
    """A block lasts at least this many times a request's mean decoding time."""
    replay: Replayed | None = None
    """Apply the mode to replayed requests, measure those, and keep a canary's clients at K=0."""
    least_concurrency: NonNegativeFloat = 0
    """A pair begins only while this many requests have lately been decoding, on average."""
    holdback_percent: NonNegativeFloat = 0
    """In mode On, the share of the time that goes to the K=0 blocks of pairs."""
    timed: bool = False
    """Whether to meter its pace. In mode Blocks, only speculative blocks are timed."""
    pod_tokens_per_second: NonNegativeFloat = 0
    """What a pod in the traffic outputs, from which an agent knows the cost of a turn."""
    expires_in: PositiveFloat | None = None
    """Seconds after which the pod goes down to TARGET_ONLY, unless the grant is repeated."""


class Seen(Value):
    """Proof that the operator has stored every local disable of this boot up to this count."""

    boot_id: str
    disable_count: NonNegativeInt = Field(alias=POD_COUNT)


class Directive(Value):
    """All that should be true of a pod.

    A pod ignores a directive for another release ID, or one whose (term, sequence) is not past
    the last that it took. Unless `seen` names its boot and covers its last step down, it takes
    only the rung, and only downwards.
    """

    term: NonNegativeInt = 0
    sequence: NonNegativeInt = 0
    release_id: str
    rung: Rung
    """At most as low as UNLOADED: the last rung is the operator's to take."""
    stamp: NonNegativeInt = 0
    """Changes whenever the rung does. Reports echo it."""
    seen: Seen | None = None
    grant: Grant = Grant()
    certify: str | None = None
    """Certify the bundle, once for each value. This needs only TARGET_ONLY; a lower rung, or
    taking the value away, ends it."""
    profile: Profile | None = None
    triggers: Triggers = Triggers()
    drafters: Drafters | None = None
    latency_limits: dict[Latency, PositiveFloat] = Field(default_factory=dict)
    """The SLO's, in seconds. From protocol 3 on, pods count the requests over each."""

    def only_lowering(self) -> "Directive":
        """Without `seen`, it can only lower, and acknowledges nothing."""
        return Directive(release_id=self.release_id, rung=self.rung, stamp=self.stamp)


class LocalDisable(Value):
    """A disable that the pod carried out by itself, reported until it is seen."""

    number: NonNegativeInt = Field(alias=POD_COUNT)
    """Counts up within a pod, across restarts of its container."""
    time: EpochSeconds
    scope: Scope
    cause: Cause
    state_before: Rung
    state_after: Rung
    occurrence: PositiveInt = 1
    """How often this reason has come in a row, in this pod."""
    until: float | None = None
    """The end of its back-off, if it is a suspension."""

    @property
    def latches(self) -> bool:
        return self.scope is Scope.RELEASE

    @property
    def lowers(self) -> bool:
        """Readiness only tells of what already ran at K=0."""
        return self.cause.trigger is not Trigger.READINESS


class Meter(Counts):
    """One boot's counts of live traffic in one trial, whatever its rung and mode."""

    trial: str | None = None
    paces: tuple[Pace, ...] | None = None
    """Set once the grant has been `timed`."""
    day: Day | None = None
    """Set in a trial, if the pod has served for a day."""


class Report(Value):
    """All that is true of a pod: sent on connecting, on a change of state, and as a heartbeat."""

    protocol: PositiveInt = PROTOCOL
    release_id: str
    boot_id: str
    hardware: str | None = None
    """Known once the target is loaded."""
    rung: Rung
    """What the engine has confirmed. A pod boots at UNLOADED."""
    stamp: NonNegativeInt = 0
    """Of the last directive that the engine took."""
    obstacle: str | None = None
    """Why the pod cannot do as it was directed, such as a draft model that will not load."""
    proposer_is_gone: bool | None = None
    """Set once it has freed weights that it cannot load again. Only a new pod can speculate."""
    terminating: bool = False
    open_streams: NonNegativeInt = 0
    disable_count: NonNegativeInt = Field(0, alias=POD_COUNT)
    """The number of its latest disable."""
    disables: tuple[LocalDisable, ...] = ()
    suspended_for: str | None = None
    """The reason code for which the pod holds itself down."""
    last_speculative_round: EpochSeconds | None = None
    """Seconds since the Unix epoch at which the last round with drafts was published."""
    profile_generation: str | None = None
    controller_decision_id: str | None = None
    controller_decision: Json | None = None
    meter: Meter = Meter()
    pairs: tuple[Pair, ...] = ()
    """Those of the meter's trial that this connection has not carried yet."""
    agent: AgentReport | None = None
    adapters: tuple[AdapterDrafts, ...] = ()
    receipt: Receipt | None = None
    """Present from the end of a certification for as long as the directive asks for it."""

    @property
    def heartbeat_seconds(self) -> float:
        """Outside a trial only changes are read, and they are sent at once."""
        return _RESTING_HEARTBEAT_SECONDS if self.meter.trial is None else HEARTBEAT_SECONDS
