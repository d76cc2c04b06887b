"""The SpeculativeRelease: what a user asks for."""

from typing import Annotated

from pydantic import ConfigDict, Field, WithJsonSchema

from specrelease_api.bundle import Bundle
from specrelease_api.canary import Canary
from specrelease_api.ladder import Rung
from specrelease_api.names import AGENT_CONTAINER, RUNTIME_CONTAINER, STAGE_CONTAINER
from specrelease_api.triggers import Triggers
from specrelease_api.wire import DnsLabel, Input, Json, Rule, RuledInput, within

_OBJECT_NAME = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
_AMOUNT = r"^(100|[1-9]?[0-9])%$"
Amount = Annotated[
    Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=_AMOUNT)],
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": _AMOUNT, "minimum": 0, "maxLength": 4}
    ),
]


class Rollout(RuledInput):
    """How pods are replaced, in a rollout and in a rollback."""

    rules = (
        Rule(
            "maxSurge and maxUnavailable cannot both be 0",
            "!(string(self.maxSurge) in ['0', '0%'] && string(self.maxUnavailable) in ['0', '0%'])",
            lambda it: not (it.max_surge in (0, "0%") and it.max_unavailable in (0, "0%")),
        ),
    )

    max_surge: Amount = "25%"
    """The pods allowed above `replicas`: a number, or a percentage that is rounded up."""
    max_unavailable: Amount = "25%"
    """The pods that may be missing: a number, or a percentage that is rounded down."""
    rung_deadline_seconds: int = Field(60, ge=1)
    """A pod that has not confirmed a lower state within this time is evicted, within
    `maxUnavailable` and its disruption budget. If it is still there after as long again, the
    release is Stalled."""
    drain_deadline_seconds: int = Field(600, ge=1)
    """The longest that a stopping pod waits for its open streams."""
    progress_deadline_seconds: int = Field(600, ge=1)
    """How long a pod or a sealing Job may be in trouble before the release is Stalled."""
    keep_prior_seconds: int = Field(0, ge=0)
    """How long the prior release keeps its pods after a promotion, out of the Service and beyond
    `maxSurge`, so that a rollback need not wait for any to start. It keeps those that the last
    stage left it: half of `replicas` with the default stages. They give way at once to the next
    candidate, or to a promoted pod that finds no room."""
    history_limit: int = Field(5, ge=1, le=20)
    """The earlier promoted revisions that are kept, without pods, to go back to. As many latched
    ones are kept too, with the receipts and latches of all these, and the latest 10 other receipts
    and 100 other latches."""


class DisruptionBudget(Input):
    """A PodDisruptionBudget over the pods of all revisions."""

    enabled: bool = True
    """Turn it off if you have one of your own: a pod under two cannot be evicted."""
    max_unavailable: Amount = 1
    """The pods that node drains may take at once: a number or a percentage."""


class NetworkPolicy(Input):
    """A NetworkPolicy that lets only the operator reach the pods' control port."""

    clients: tuple[Json, ...] = Field((), max_length=32)
    """Who may reach the serving port, as a NetworkPolicy's `from`. Remember your proxy and
    Prometheus. Empty admits nobody, and leaves the port to your own policies."""


class Service(RuledInput):
    """The Service that speaks the OpenAI API."""

    rules = (
        Rule(
            "give httpRoute or inferencePool; a route that leads to the pool needs no naming",
            "!has(self.httpRoute) || !has(self.inferencePool)",
            lambda it: not (it.http_route and it.inference_pool),
        ),
    )

    name: DnsLabel | None = None
    """Unset means the release's own name."""
    port: int = Field(8000, ge=1, le=65535)
    """The Service's port."""
    served_model_names: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field(
        (), max_length=16
    )
    """Names that requests may give as `model`, beside the release's and the target's."""
    http_route: Annotated[str, Field(pattern=_OBJECT_NAME, max_length=253)] | None = None
    """An HTTPRoute of yours in this namespace that has the Service as a backend. A stage's weight
    is then exact: it is set on a second backend, the Service `<release>-candidate`. It rises only
    as the candidate's pods become ready. The written weights come back when the canary ends, or the
    release is deleted. Beside other backends, the sum of the two stays as you wrote it, and the
    share is rounded down to what that sum can express. A route that is missing or refused stalls
    the release, and blocks no rollback."""
    inference_pool: Annotated[str, Field(pattern=_OBJECT_NAME, max_length=253)] | None = None
    """An InferencePool of yours in this namespace. Once `replicas` pods are ready, its selector and
    target port are kept to those of the Service, and yours come back when the release is deleted.
    Weights are then in whole pods, and the picker's scoring can skew them. A pool that is missing
    or refused stalls the release."""


class TemplateMetadata(Input):
    """Added to every pod."""

    labels: dict[str, str] | None = None
    """Labels for the pods."""
    annotations: dict[str, str] | None = None
    """Annotations for the pods."""


class Container(Input):
    """Any of a container's fields."""

    model_config = ConfigDict(extra="allow")

    name: str
    """`runtime` is the server, whose image and command come from the bundle."""
    startup_probe: Json | None = None
    """With no action of its own, it asks /health."""
    readiness_probe: Json | None = None
    """With no action of its own, it asks /health."""
    liveness_probe: Json | None = None
    """With no action of its own, it asks /health."""


class PodSpec(Input):
    """Any of a pod's fields, such as volumes, tolerations or nodeSelector."""

    model_config = ConfigDict(extra="allow")

    containers: tuple[Container, ...] | None = None
    """The one named `runtime` is merged into the server's. One named `agent`, with no image, gives
    the `resources` of a stock engine's agent, in place of requests of 250m and 512Mi and limits of
    2 and 2Gi. The others run beside them."""
    init_containers: tuple[Json, ...] | None = None
    """They also run before the sealing Job, without their devices. One named `stage`, with no
    image, gives the `resources` of the one that prepares a stock engine's models. It otherwise has
    those of `runtime`, without devices."""


class Template(Input):
    """Ordinary pod settings. An edit makes a new revision, unless it is to `metadata`,
    `imagePullSecrets`, `priorityClassName`, `tolerations` or `topologySpreadConstraints`."""

    metadata: TemplateMetadata | None = None
    spec: PodSpec | None = None


class Drafter(Input):
    """The Deployment of a bundle's remote drafter. Editing this starts no canary."""

    replicas: int = Field(1, ge=1, le=100)
    """For each revision that has pods. The serving pods are dealt out among them, with the others
    as spares."""
    template: Template | None = None
    """Unset means `spec.template`, without its labels, and so with its GPUs."""


class Sealing(Input):
    """The pod that seals a bundle. It has the rest of `spec.template`, but not its labels."""

    resources: Json | None = None
    """Of its containers. Unset, it asks for 100m of CPU and 512Mi, with limits of 2 and 1Gi. What
    you set replaces all of that."""
    labels: dict[str, str] | None = None
    """Those that it needs to reach the models, as for a workload identity or an egress policy."""


def only_sizes_ours(container: Json) -> bool:
    """Whether an entry of a template stands for a container that we add."""
    return container.get("name") in (AGENT_CONTAINER, STAGE_CONTAINER) and "image" not in container


class ReleaseSpec(RuledInput):
    """A model service, and the bundle that it should move to."""

    rules = (
        Rule(
            "maxState goes down to UNLOADED at most",
            "self.maxState != 'PRIOR_RELEASE'",
            lambda it: it.max_state is not Rung.PRIOR_RELEASE,
        ),
    )

    replicas: int = Field(1, ge=0, le=1000)
    """The pods that serve, across all revisions. An autoscaler may set it, through `scale`."""
    bundle: Bundle
    canary: Canary = Canary()
    triggers: Triggers = Triggers()
    max_state: Rung = Rung.ENABLED
    """A ceiling on every revision's state, down to UNLOADED. Raising it again lifts it."""
    rollout: Rollout = Rollout()
    service: Service = Service()
    disruption_budget: DisruptionBudget = DisruptionBudget()
    drafter: Drafter | None = None
    network_policy: NetworkPolicy | None = None
    sealing: Sealing | None = None
    template: Template | None = None

    @property
    def added_resources(self) -> dict[str, Json]:
        """Those that `template` gives the containers that we add, by their names."""
        pod = within(self.template.to_json() if self.template else {}, "spec")
        every = (*pod.get("containers", ()), *pod.get("initContainers", ()))
        return {it["name"]: within(it, "resources") for it in every if only_sizes_ours(it)}

    @property
    def own_container(self) -> Json:
        """What `template` says of the server's container."""
        pod = within(self.template.to_json() if self.template else {}, "spec")
        own = (it for it in pod.get("containers", ()) if it["name"] == RUNTIME_CONTAINER)
        return next(own, {})

    @property
    def devices(self) -> dict[str, int]:
        """The extended resources that the server's container asks for, such as GPUs."""
        limits = within(within(self.own_container, "resources"), "limits")
        counts = {name: int(it) for name, it in limits.items() if str(it).isdecimal()}
        return {name: count for name, count in counts.items() if count and "/" in name}
