"""Many promoted releases of one stand-in pod each, in namespaces of their own."""

import itertools
import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from hack.support.kubectl import Kubectl, wait_for
from specrelease_api.names import API_VERSION, PROMOTE

NAMESPACE = "fleet"
_AT_ONCE = 25
_IN_A_NAMESPACE = 100
_RESTORERS, _MOST_BEHIND = 3, 200
_QUIET_SECONDS = 3
_SAMPLE = "the-sample"
_WRITES = re.compile(
    r'apiserver_request_total\{.*resource="(\w+)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)'
)
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_ON_NODE = {
    "metadata": {"annotations": {"prometheus.io/scrape": "false"}},
    "spec": {
        "nodeSelector": {"kubernetes.io/hostname": "stand-ins"},
        "tolerations": [{"key": "stand-ins"}],
    },
}


def release(name, model, **spec):
    bundle = {
        "target": {"model": model},
        "proposer": {"method": "ngram"},
        "controller": {"policy": "fixed_k"},
    }
    metadata = {"name": name}
    head = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease", "metadata": metadata}
    return head | {"spec": {"bundle": bundle} | spec}


def create(kubectl, *documents):
    kubectl("create", "--validate=false", "-f", "-", stdin="\n".join(map(json.dumps, documents)))


def writes(kubectl):
    """By anyone, since the API server does not count by client. Leases are renewed regardless."""
    counts = Counter()
    for resource, count in _WRITES.findall(kubectl("get", "--raw", "/metrics")):
        counts[resource] += 0 if resource in ("leases", "serviceaccounts") else int(float(count))
    return counts


class Fleet:
    def __init__(self, kubectl: Kubectl):
        self.size, self._numbers = 0, itertools.count(1)
        self.kubectl = fleet = replace(kubectl, namespace=NAMESPACE)
        fleet("create", "namespace", NAMESPACE)
        fleet("create", "serviceaccount", "node")
        admin = ("--clusterrole=cluster-admin", f"--serviceaccount={NAMESPACE}:node")
        fleet("create", "clusterrolebinding", "stand-ins", *admin)
        container = {
            "name": "node",
            "image": "runtime",
            "command": ["python", str(Path(__file__).resolve().with_name("stand_in_node.py"))],
            "env": [{"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "securityContext": RESTRICTED,
        }
        spec = {"serviceAccountName": "node", "containers": [container]}
        create(
            fleet, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, "spec": spec}
        )
        # It warms the operator up too.
        self._backup = self._back_up(self._add([_SAMPLE]))

    def add(self, count):
        """The whole way: each is sealed, certified, begins its canary and is promoted by hand."""
        self._add([f"r{number}" for number in range(count)])

    def restore(self, count):
        """From a backup of the first, which is a quicker way to the same objects and links."""
        sizes = [min(_IN_A_NAMESPACE, count - it) for it in range(0, count, _IN_A_NAMESPACE)]
        with ThreadPoolExecutor(_RESTORERS) as pool:
            list(pool.map(self._restore, sizes, itertools.accumulate(sizes, initial=self.size)))
        self.size += count
        self.await_pods(self.size)

    def speculating(self):
        """How many pods are, and when one last ceased to, by their own clock."""
        return json.loads(self.kubectl("logs", "node", "--tail=1"))

    def await_pods(self, count):
        wait_for(f"{count} pods to speculate", lambda: self.speculating()[0] == count)

    def await_quiet(self):
        """Returns when the last write was seen."""
        before, seen_at = writes(self.kubectl), time.time()
        while True:
            time.sleep(_QUIET_SECONDS)
            if before == (before := writes(self.kubectl)):
                return seen_at
            seen_at = time.time()

    def _restore(self, count, before):
        wait_for("restored pods", lambda: self.speculating()[0] >= before - _MOST_BEHIND)
        named = (
            it.replace(_SAMPLE, f"r{number}") for number in range(count) for it in self._backup
        )
        create(self._new_namespace(), *map(json.loads, named))

    def _new_namespace(self):
        self.kubectl("create", "namespace", name := f"{NAMESPACE}-{next(self._numbers)}")
        return replace(self.kubectl, namespace=name)

    def _add(self, names):
        kubectl, left, promoted = self._new_namespace(), list(names), set()

        def advance():
            time.sleep(0.5)
            # As a table, which is far less for the API server to write and for kubectl to read.
            rows = [it.split() for it in kubectl("get", "specrel", "--no-headers").splitlines()]
            if ready := {it[0] for it in rows if "Canary" in it} - promoted:
                kubectl("annotate", "specrel", *ready, f"{PROMOTE}=1")
                promoted.update(ready)
            done = sum({"Promoted", "ENABLED"} <= set(it) for it in rows)
            if more := left[: _AT_ONCE - len(rows) + done]:
                create(kubectl, *(release(it, "/none", template=_ON_NODE) for it in more))
                del left[: len(more)]
            return done == len(names)

        wait_for("the added releases", advance)
        self.size += len(names)
        return kubectl

    @staticmethod
    def _back_up(kubectl):
        """Its parts come before the release, as in the manual."""
        parts = kubectl.parts("controllerrevisions,configmaps", _SAMPLE)
        items = [*parts, kubectl.get("specrel", _SAMPLE)]
        for it in items:
            it.pop("status", None)
            kept = ("name", "labels", "annotations")
            it["metadata"] = {key: part for key, part in it["metadata"].items() if key in kept}
        # The operator makes the seal's ConfigMap again from its ControllerRevision.
        return [json.dumps(it) for it in items if "bundle.json" not in it.get("data", {})]
