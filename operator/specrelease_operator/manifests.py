"""The objects that a plan stands for."""

import json
from dataclasses import dataclass
from datetime import datetime

from specrelease_api.bundle import Bundle, abbreviate, digest_of
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.drafter import DRAFTER, DRAFTER_PORT
from specrelease_api.ladder import LADDER, Scope
from specrelease_api.names import (
    COMPONENT_LABEL,
    GROUP,
    RELEASE_LABEL,
    REVISION_LABEL,
    RUNTIME_CONTAINER,
    SPECULATIVE_LABEL,
)
from specrelease_api.pod import CONTROL_PORT, HTTP_PORT
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind
from specrelease_operator.decide.plan import Notice
from specrelease_operator.drafter_template import drafter_template
from specrelease_operator.pod_template import SEAL_KEY, serving_template
from specrelease_operator.receipts import RECEIPT, receipt_data, receipt_name
from specrelease_operator.route import CANDIDATE_SERVICE, Backends
from specrelease_operator.sealing_job import job_spec
from specrelease_operator.settings import Settings
from specrelease_operator.stock_template import stock_template

MANIFEST_DIGEST = f"{GROUP}/manifest"
_EVENT_MESSAGE_LIMIT = 1000


@dataclass(frozen=True)
class Manifests:
    release: Json
    spec: ReleaseSpec
    token: str
    settings: Settings

    @property
    def name(self) -> str:
        return str(self.release["metadata"]["name"])

    def service(self, selected: str | None) -> Json:
        return self._service(Backends.of(self.release).stable, "service", selected)

    def candidate_service(self, selected: str | None) -> Json:
        return self._service(Backends.of(self.release).candidate, CANDIDATE_SERVICE, selected)

    def guards(self) -> list[Json]:
        """The disruption budget and the network policy, where the release wants them."""
        budget = self.spec.disruption_budget
        pods, wanted = {"matchLabels": self._labels(RUNTIME_CONTAINER, None)}, []
        if budget.enabled:
            spec: Json = {
                "selector": pods,
                "maxUnavailable": budget.max_unavailable,
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            }
            wanted.append(
                self._owned(Kind.PodDisruptionBudget, self.name, "guard", None, spec=spec)
            )
        return wanted + self._network_policy(self.name, "guard", RUNTIME_CONTAINER)

    def deployments(
        self, revision: str, sealed: Bundle, replicas: int, speculating: int
    ) -> list[Json]:
        """A stock engine's pods that speculate have a Deployment of their own."""
        plain = self.deployment(revision, sealed, replicas - speculating)
        if not (sealed.runtime.is_stock and sealed.speculates):
            return [plain]
        return [plain, self.deployment(revision, sealed, speculating, speculative=True)]

    def deployment(
        self, revision: str, sealed: Bundle, replicas: int, *, speculative: bool = False
    ) -> Json:
        name, labels = f"{self.name}-{revision}", self._labels(RUNTIME_CONTAINER, revision)
        kind = {SPECULATIVE_LABEL: json.dumps(speculative)} if sealed.runtime.is_stock else {}
        template = serving_template(
            self.name, self.spec, sealed, labels=labels | kind, seal=name, token=self.token
        )
        if sealed.runtime.is_stock:
            names = [*self.spec.service.served_model_names, self.name, sealed.target.model]
            names = list(dict.fromkeys(names))
            template = stock_template(template, sealed, names, speculative=speculative)
        rollout = self.spec.rollout
        pace = {"maxSurge": rollout.max_surge, "maxUnavailable": rollout.max_unavailable}
        spec = {
            "replicas": replicas,
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": labels | kind},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
            "template": template,
        }
        name += "-spec" * speculative
        manifest = self._owned(Kind.Deployment, name, RUNTIME_CONTAINER, revision, spec=spec)
        manifest["metadata"]["labels"] |= kind
        return manifest

    def drafters(self, replicas: dict[str, int], seals: dict[str, Bundle]) -> list[Json]:
        """Their Deployments, and a network policy beside the serving pods'."""
        targets = {"podSelector": {"matchLabels": self._labels(RUNTIME_CONTAINER, None)}}
        asks = {"ports": [{"port": DRAFTER_PORT}], "from": [targets]}
        policy = self._network_policy(f"{self.name}-{DRAFTER}", DRAFTER, DRAFTER, asks)
        wanted = policy if replicas else []
        for revision, count in replicas.items():
            seal, labels = f"{self.name}-{revision}", self._labels(DRAFTER, revision)
            spec = {
                "replicas": count,
                "revisionHistoryLimit": 0,
                "selector": {"matchLabels": labels},
                # Its targets can do without it, and a full cluster has no device for a second.
                "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}},
                "template": drafter_template(
                    self.name,
                    self.spec,
                    seals[revision],
                    labels=labels,
                    seal=seal,
                    token=self.token,
                ),
            }
            name = f"{seal}-{DRAFTER}"
            wanted.append(self._owned(Kind.Deployment, name, DRAFTER, revision, spec=spec))
        return wanted

    def seal(self, revision: str, sealed: Bundle) -> Json:
        data = {SEAL_KEY: json.dumps(sealed.to_json(), indent=2)}
        name = f"{self.name}-{revision}"
        return self._owned(Kind.ConfigMap, name, "seal", revision, immutable=True, data=data)

    def controller_revision(self, revision: str, sealed: Bundle, attempt: int) -> Json:
        """Only for the revision in `spec`, whose bundle it keeps as written."""
        data = {"bundle": self.release["spec"]["bundle"], "sealed": sealed.to_json()}
        name = f"{self.name}-{revision}"
        kind = Kind.ControllerRevision
        return self._owned(kind, name, "seal", revision, revision=attempt, data=data)

    def seal_job(self, revision: str) -> Json:
        spec = job_spec(self.spec, self.settings, self._labels("sealing", revision))
        return self._owned(Kind.Job, f"{self.name}-seal-{revision}", "sealing", revision, spec=spec)

    def receipt(self, key: str, receipt: Receipt) -> Json:
        name, data = receipt_name(self.name, key, receipt), receipt_data(key, receipt)
        return self._owned(Kind.ConfigMap, name, RECEIPT, None, immutable=True, data=data)

    def disable_event(self, event: DisableEventSpec) -> Json:
        """Named by what it records, so writing it again after a crash makes no second one.

        It has no owner, so it outlives the release.
        """
        pod = None if event.scope is Scope.RELEASE else event.pod
        identity = [self.release["metadata"]["uid"], event.release_id, event.reason_code, pod]
        if event.state_before is event.state_after:
            identity.append(event.time.isoformat())  # One descent may have several of these.
        step = LADDER.index(event.state_after)
        name = f"{self.name}-{event.failure_epoch:03}-{abbreviate(digest_of(identity))[:6]}-{step}"
        labels = {RELEASE_LABEL: self.name, REVISION_LABEL: event.revision}
        return Kind.DisableEvent.manifest({"name": name, "labels": labels}, spec=event.to_json())

    def event(self, notice: Notice, now: datetime) -> Json:
        time = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        return Kind.Event.manifest(
            {"name": f"{self.name}.{abbreviate(digest_of([notice.message, now.isoformat()]))}"},
            involvedObject=self._reference() | {"namespace": self.release["metadata"]["namespace"]},
            type="Warning" if notice.warning else "Normal",
            reason=notice.reason,
            message=notice.message[:_EVENT_MESSAGE_LIMIT],
            source={"component": "specrelease"},
            firstTimestamp=time,
            lastTimestamp=time,
            count=1,
        )

    def _network_policy(self, name: str, component: str, of_pods: str, *more: Json) -> list[Json]:
        if (policy := self.spec.network_policy) is None:
            return []
        clients: Json = {"ports": [{"port": HTTP_PORT}]}
        clients |= {"from": list(policy.clients)} if policy.clients else {}
        control = {"ports": [{"port": CONTROL_PORT}], "from": [self._operator_pods()]}
        spec = {
            "podSelector": {"matchLabels": self._labels(of_pods, None)},
            "policyTypes": ["Ingress"],
            "ingress": [clients, control, *more],
        }
        return [self._owned(Kind.NetworkPolicy, name, component, None, spec=spec)]

    def _operator_pods(self) -> Json:
        namespace = {"kubernetes.io/metadata.name": self.settings.namespace}
        pods = {
            "app.kubernetes.io/name": "specrelease",
            "app.kubernetes.io/instance": self.settings.name,
        }
        return {
            "namespaceSelector": {"matchLabels": namespace},
            "podSelector": {"matchLabels": pods},
        }

    def _service(self, name: str, component: str, selected: str | None) -> Json:
        spec = {
            "selector": self._labels(RUNTIME_CONTAINER, selected),
            "ports": [{"name": "http", "port": self.spec.service.port, "targetPort": "http"}],
        }
        return self._owned(Kind.Service, name, component, None, spec=spec)

    def _owned(
        self, kind: Kind, name: str, component: str, of_revision: str | None, /, **body: object
    ) -> Json:
        metadata = {
            "name": name,
            "labels": self._labels(component, of_revision),
            "annotations": {MANIFEST_DIGEST: abbreviate(digest_of(body))},
            "ownerReferences": [self._reference() | {"controller": True}],
        }
        return kind.manifest(metadata, **body)

    def _labels(self, component: str, revision: str | None) -> Json:
        labels = {RELEASE_LABEL: self.name, COMPONENT_LABEL: component}
        return labels | ({REVISION_LABEL: revision} if revision else {})

    def _reference(self) -> Json:
        kind, uid = Kind.SpeculativeRelease, self.release["metadata"]["uid"]
        return {"apiVersion": kind.api_version, "kind": kind.name, "name": self.name, "uid": uid}
