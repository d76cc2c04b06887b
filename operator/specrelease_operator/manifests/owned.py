"""The objects that a plan stands for."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from specrelease_api.bundle import Bundle, abbreviate, digest_of
from specrelease_api.drafter import DRAFTER, DRAFTER_PORT
from specrelease_api.names import (
    COMPONENT_LABEL,
    CONTROL_SUBJECT,
    MANIFEST_DIGEST,
    RECORD,
    RELEASE_LABEL,
    RESTARTED_AT,
    REVISION_LABEL,
    RUNTIME_CONTAINER,
    SPECULATIVE_LABEL,
    WORKER,
    WRITTEN,
)
from specrelease_api.pod import CERTIFICATE_FILE, CONTROL_PORT, HTTP_PORT, KEY_FILE
from specrelease_api.receipts import Receipt
from specrelease_api.release import Drafter, ReleaseSpec, Template
from specrelease_api.status import Latch
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, label
from specrelease_operator.credentials import Credentials
from specrelease_operator.decide.state import Notice
from specrelease_operator.manifests.drafter_template import drafter_template
from specrelease_operator.manifests.pod_template import SEAL_KEY, merge, serving_template
from specrelease_operator.manifests.receipts import RECEIPT, receipt_data, receipt_name
from specrelease_operator.manifests.sealing_job import job_spec
from specrelease_operator.manifests.seals import SEAL
from specrelease_operator.manifests.stock_template import stock_template
from specrelease_operator.manifests.workloads import WORKLOADS, workload_of
from specrelease_operator.settings import ChartValues
from specrelease_operator.world import SealRecord

CANDIDATE_SERVICE = "candidate-service"
"""The value of its component label."""
_EVENT_MESSAGE_LIMIT = 1000


@dataclass(frozen=True)
class Manifests:
    release: Json
    spec: ReleaseSpec
    credentials: Credentials
    settings: ChartValues

    @property
    def name(self) -> str:
        return str(self.release["metadata"]["name"])

    @property
    def owners(self) -> list[Json]:
        """None once the release is going, or the garbage collector would take what is orphaned."""
        is_going = "deletionTimestamp" in self.release["metadata"]
        return [] if is_going else [self._reference() | {"controller": True}]

    def under(self, record: SealRecord) -> Self:
        """With a revision's own templates."""
        own, drafters = record.template, record.drafter_template
        if time := record.standing.restarted_at:
            own, drafters = _restarted(own, time), drafters and _restarted(drafters, time)
        drafter = (self.spec.drafter or Drafter()).replace(template=drafters)
        return replace(self, spec=self.spec.replace(template=own, drafter=drafter))

    def service(self, selected: str | None) -> Json:
        return self._service(service_names(self.release)[0], "service", selected)

    def candidate_service(self, selected: str | None) -> Json:
        return self._service(service_names(self.release)[1], CANDIDATE_SERVICE, selected)

    def guards(self, sealed: Iterable[Bundle] = (), resting: Collection[Json] = ()) -> list[Json]:
        """The disruption budget and the network policies, where the release wants them.

        The `resting` pods are unready on purpose, and would use the budget up.
        """
        budget, wanted = self.spec.disruption_budget, []
        amount, rules, peers = budget.max_unavailable, [], []
        pods: Json = {"matchLabels": self._labels(RUNTIME_CONTAINER, None)}
        if any(it.runtime.topology.nodes for it in sealed):
            # Any pod takes its group with it, so a percentage is of the groups.
            if isinstance(amount, str):
                amount = math.ceil(int(amount[:-1]) * self.spec.replicas / 100)
            pods = {"matchLabels": {RELEASE_LABEL: self.name}}
            rules = [
                {"key": COMPONENT_LABEL, "operator": "In", "values": [RUNTIME_CONTAINER, WORKER]}
            ]
            peers = [{"from": [{"podSelector": pods | {"matchExpressions": list(rules)}}]}]
            wanted += self._network_policy(f"{self.name}-{WORKER}", "guard", WORKER, *peers)
        for key in (it.template_label for it in WORKLOADS.values()):
            if hashes := sorted({label(pod, key) for pod in resting} - {""}):
                rules.append({"key": key, "operator": "NotIn", "values": hashes})
        if budget.enabled:
            spec: Json = {
                "selector": pods | {"matchExpressions": rules} if rules else pods,
                "maxUnavailable": amount,
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            }
            wanted.append(
                self._owned(Kind.PodDisruptionBudget, self.name, "guard", None, spec=spec)
            )
        return wanted + self._network_policy(self.name, "guard", RUNTIME_CONTAINER, *peers)

    def deployment(
        self,
        revision: str,
        sealed: Bundle,
        replicas: int,
        *,
        speculative: bool = False,
        shim: bool = False,
    ) -> Json:
        """Or whichever workload suits the seal. The control decides how many there are."""
        name, labels = f"{self.name}-{revision}", self._labels(RUNTIME_CONTAINER, revision)
        has_agent = sealed.runtime.is_stock
        kind = {SPECULATIVE_LABEL: json.dumps(speculative)} if has_agent else {}
        template = serving_template(
            self.name,
            self.spec,
            sealed,
            labels=labels | kind,
            seal=name,
            credentials=self.credentials,
        )
        if has_agent:
            names = [*self.spec.service.served_model_names, self.name, sealed.target.model]
            names = list(dict.fromkeys(names))
            template = stock_template(
                template,
                sealed,
                names,
                self.spec.added_resources,
                speculative=speculative,
                shim=shim,
                assigns_users=self.settings.assigns_users,
            )
        workload = workload_of(sealed)
        spec = workload.spec(template, labels | kind, sealed, replicas, self.spec)
        name += "-spec" * speculative
        manifest = self._owned(workload.kind, name, RUNTIME_CONTAINER, revision, spec=spec)
        manifest["metadata"]["labels"] |= kind
        manifest["metadata"]["annotations"] |= workload.annotations(template)
        return manifest

    def drafter_policy(self) -> list[Json]:
        targets = {"podSelector": {"matchLabels": self._labels(RUNTIME_CONTAINER, None)}}
        asks = {"ports": [{"port": DRAFTER_PORT}], "from": [targets]}
        return self._network_policy(f"{self.name}-{DRAFTER}", DRAFTER, DRAFTER, asks)

    def drafter(self, revision: str, sealed: Bundle, replicas: int) -> Json:
        seal, labels = f"{self.name}-{revision}", self._labels(DRAFTER, revision)
        spec = {
            "replicas": replicas,
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": labels},
            # Its targets can do without it, and a full cluster has no device for a second.
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}},
            "template": drafter_template(
                self.name, self.spec, sealed, labels=labels, seal=seal, credentials=self.credentials
            ),
        }
        return self._owned(Kind.Deployment, f"{seal}-{DRAFTER}", DRAFTER, revision, spec=spec)

    def seal_copy(self, kind: Kind, sealed: Bundle, written: Json, record: SealRecord) -> Json:
        """The ConfigMap that pods mount, or the ControllerRevision. Either restores the other."""
        revision, seal, notes = record.standing.name, sealed.to_json(), self.seal_notes(record)
        body: Json = {"revision": record.attempt, "data": {"bundle": written, "sealed": seal}}
        if kind is Kind.ConfigMap:
            body = {"immutable": True, "data": {SEAL_KEY: json.dumps(seal, indent=2)}}
            notes[WRITTEN] = json.dumps(written, sort_keys=True)
        copy = self._owned(kind, f"{self.name}-{revision}", SEAL, revision, **body)
        copy["metadata"]["annotations"] |= notes
        return copy

    def seal_notes(self, record: SealRecord) -> dict[str, str]:
        """The annotations that change in the life of a seal."""
        return {
            RECORD: record.model_dump_json(exclude_none=True),
            CONTROL_SUBJECT: self.credentials.subject,
        }

    def pod_secret(self) -> Json:
        name, identity = self.credentials.secret_name(self.name), self.credentials.pod
        data = {CERTIFICATE_FILE: identity.certificate, KEY_FILE: identity.key}
        return self._owned(Kind.Secret, name, "identity", None, immutable=True, stringData=data)

    def latch(self, latch: Latch) -> Json:
        """It has no owner, so it outlives the release."""
        labels = {RELEASE_LABEL: self.name, REVISION_LABEL: latch.revision}
        name = f"{self.name}-{abbreviate(digest_of(latch.key))}"
        return Kind.Latch.manifest({"name": name, "labels": labels}, spec=latch.to_json())

    def seal_job(self, revision: str) -> Json:
        spec = job_spec(self.spec, self.settings, self._labels("sealing", revision))
        return self._owned(Kind.Job, f"{self.name}-seal-{revision}", "sealing", revision, spec=spec)

    def receipt(self, key: str, receipt: Receipt) -> Json:
        name, data = receipt_name(self.name, key, receipt), receipt_data(key, receipt)
        return self._owned(Kind.ConfigMap, name, RECEIPT, None, immutable=True, data=data)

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
        clients = {"ports": [{"port": HTTP_PORT}], "from": list(policy.clients)}
        control = {"ports": [{"port": CONTROL_PORT}], "from": [self._operator_pods()]}
        spec = {
            "podSelector": {"matchLabels": self._labels(of_pods, None)},
            "policyTypes": ["Ingress"],
            # A rule with no source would admit every one.
            "ingress": [*[clients] * bool(policy.clients), control, *more],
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
            "annotations": {
                MANIFEST_DIGEST: abbreviate(digest_of(body)),
                CONTROL_SUBJECT: self.credentials.subject,
            },
            "ownerReferences": self.owners,
        }
        return kind.manifest(metadata, **body)

    def _labels(self, component: str, revision: str | None) -> Json:
        labels = {RELEASE_LABEL: self.name, COMPONENT_LABEL: component}
        return labels | ({REVISION_LABEL: revision} if revision else {})

    def _reference(self) -> Json:
        kind, uid = Kind.SpeculativeRelease, self.release["metadata"]["uid"]
        return {"apiVersion": kind.api_version, "kind": kind.name, "name": self.name, "uid": uid}


def service_names(release: Json) -> tuple[str, str]:
    """Of the one that clients use, and of the candidate's."""
    name = release["metadata"]["name"]
    return release["spec"].get("service", {}).get("name", name), f"{name}-candidate"


def _restarted(template: Template | None, time: datetime) -> Template:
    mark = {"metadata": {"annotations": {RESTARTED_AT: time.isoformat()}}}
    return Template.model_validate(merge(template.to_json() if template else {}, mark))
