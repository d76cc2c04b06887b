"""Ways to look at a sandbox that cost no process, and that ask pods themselves where they can."""

import http.client
import json
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from specrelease_api.drill import DRILL_PATH, DrillAnswer
from specrelease_api.ladder import Rung
from specrelease_api.names import API_VERSION, COMPONENT_LABEL, RELEASE_LABEL
from specrelease_api.pod import HTTP_PORT
from specrelease_sandbox.errors import SandboxError
from tests.chaos.record import Scrape

SYSTEM = "specrelease-system"
OURS = f"/apis/{API_VERSION}/namespaces/default"
DRILL_TOKEN = "chaos"
UNREACHABLE = (OSError, SandboxError, http.client.HTTPException)
LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/specrelease"


class Probes:
    def __init__(self, sandbox, release):
        path = Path(sandbox.env()["KUBECONFIG"])
        config = yaml.safe_load(path.read_text())
        self.release, self.faults = release, sandbox.faults
        self.server = config["clusters"][0]["cluster"]["server"]
        self.token = config["users"][0]["user"]["token"]
        self.authority = str(path.with_name("pki") / "ca.crt")
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, self.authority
        self._session.headers["Authorization"] = f"Bearer {self.token}"

    def call(self, method, path, body=None, **query):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        reply = self._session.request(
            method, self.server + path, query, headers=headers, json=body, timeout=10
        )
        if not reply.ok:
            raise ConnectionError(f"{method} {path}: {reply.text}")
        return reply.json()

    def stored(self):
        return self.call("GET", f"{OURS}/speculativereleases/{self.release}")

    def patch(self, changes):
        self.call("PATCH", f"{OURS}/speculativereleases/{self.release}", changes)

    def events(self):
        selector = f"{RELEASE_LABEL}={self.release}"
        return self.call("GET", f"{OURS}/disableevents", labelSelector=selector)["items"]

    def pods(self):
        selector = f"{RELEASE_LABEL}={self.release},{COMPONENT_LABEL}=runtime"
        return self.call("GET", "/api/v1/namespaces/default/pods", labelSelector=selector)["items"]

    def leader(self):
        return self.holder().partition("_")[0]

    def holder(self):
        return self.call("GET", LEASE)["spec"].get("holderIdentity", "")

    def is_led(self):
        renewed = datetime.fromisoformat(self.call("GET", LEASE)["spec"]["renewTime"])
        return time.time() - renewed.timestamp() < 3

    def scrape(self, pod):
        began = time.time()
        families = text_string_to_metric_families(self._ask(pod, "GET", "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]

        def of(name):
            return [it for it in samples if it.name == f"specrelease_{name}"]

        return Scrape(
            pod=pod,
            began=began,
            ended=time.time(),
            release_id=of("runtime_info")[0].labels["release_id"],
            rung=next(Rung(it.labels["rung"]) for it in of("rung") if it.value),
            drafts=sum(it.value for it in of("draft_tokens_total")),
            broken=sum(
                it.value
                for it in of("requests_total")
                if it.labels["outcome"] in ("failed", "cancelled")
            ),
        )

    def drill(self, pod, fault):
        """The pod's own disable, or None if it was in no state to have one."""
        code, text = self._ask(pod, "POST", DRILL_PATH, {"token": DRILL_TOKEN, "fault": fault}, 30)
        return DrillAnswer.model_validate_json(text).outcome.disable if code == 200 else None

    def _ask(self, pod, method, path, body=None, timeout=3):
        with closing(http.client.HTTPConnection("pod")) as connection:
            connection.sock = self.faults.dial(f"default/{pod}", HTTP_PORT, timeout)
            headers = {"Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()


def is_serving(pod):
    conditions = {it["type"]: it["status"] for it in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
