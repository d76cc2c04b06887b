"""The alerts in a real Prometheus, with their minutes cut to seconds, on made-up releases."""

import json
import re
import subprocess
import time
from contextlib import suppress

import pytest
import requests
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric

from hack.support.kubectl import wait_for
from specrelease_sandbox import programs
from tests.charts.rendering import render, rules
from tests.runtime.pods import free_ports

WELL = {"ttft": 0.1, "tpot": 0.05, "ratio": 1.4, "depth": "3", "ready": 1, "suspended": 0}
RELEASES = {
    "well": ({}, None),
    "idle": ({"idle": True, "ratio": 0.7, "tpot": 0.5}, None),
    "new": ({"ready": 0, "idle": True}, None),
    "slow-tokens": ({"tpot": 0.5}, "SloMissed"),
    "slow-start": ({"ttft": 10}, "SloMissed"),
    "harmed": ({"tpot": 0.5, "ratio": 0.7}, "SpeculationBreaksSlo"),
    "no-longer-speculating": ({"tpot": 0.5, "ratio": 0.7, "depth": "0"}, "SloMissed"),
    "wasteful": ({"ratio": 0.7}, "SlowerThanBaseline"),
    "failing": ({"outcome": "failed"}, "RequestsFailing"),
    "shedding": ({"outcome": "shed"}, "RequestsFailing"),
    "misused": ({"outcome": "refused"}, None),
    "refusing": ({"outcome": "completed", "beside": ("b", "", "refused")}, "RevisionLosesRequests"),
    "given-up-on": (
        {"outcome": "completed", "beside": ("a", "spec-", "cancelled")},
        "RevisionLosesRequests",
    ),
    "misused-on-both-sides": ({"outcome": "refused", "beside": ("b", "", "refused")}, None),
    "down": ({"dies": True}, "NotServing"),
    "corrupt": ({"latched": "Correctness", "stalled": "Why"}, "CorrectnessFault"),
    "gated": ({"latched": "Gate", "stalled": "Why"}, "Disabled"),
    "by-hand": ({"latched": "Manual"}, None),
    "stuck": ({"stalled": "PodFailing"}, "Stalled"),
    "held": ({"suspended": 1}, "PodsSuspended"),
}
OF_THE_OPERATOR = ("OperatorDown", "ReconcilesFailing", "WebhookFailing")


class Exporter:
    has_trouble = False

    def collect(self):
        metric, count = Metric("made_up", "", "unknown"), time.monotonic() * 100
        self.leads = not self.has_trouble  # Read once, so that a scrape agrees with itself.
        samples = [
            ("operator_leader", {}, self.leads),
            ("operator_reconciles_total", {"result": "conflict"}, count),
            ("operator_reconciles_total", {"result": "failed"}, count * self.has_trouble),
            ("operator_webhook_posts_total", {"result": "sent"}, count),
            ("operator_webhook_posts_total", {"result": "failed"}, count * self.has_trouble),
        ]
        for name, (changes, _) in RELEASES.items():
            state = WELL | changes
            pod = {"namespace": "team", "specrelease_io_release": name, "pod": name}
            pod["specrelease_io_revision"] = 10 * "a"
            release = {"release_namespace": "team", "release_name": name}
            traffic = self._of_pod(state, 0 if state.get("idle") else count)
            samples += [(it, pod | labels, value) for it, labels, value in traffic]
            samples += [
                (it, release | labels, value) for it, labels, value in self._of_release(state)
            ]
        for name, labels, value in samples:
            metric.add_sample(f"specrelease_{name}", labels, float(value))
        yield metric

    def _of_pod(self, state, count):
        for name, key in (("time_to_first_token", "ttft"), ("time_per_output_token", "tpot")):
            for bound in ("0.05", "0.1", "0.5", "2.5", "10", "+Inf"):
                yield f"{name}_seconds_bucket", {"le": bound}, count * (state[key] <= float(bound))
        yield from self._requests({}, count, state.get("outcome", "cancelled"))
        if "beside" in state:
            letter, kind, outcome = state["beside"]
            other = {"pod": f"x-{10 * letter}-{kind}x", "specrelease_io_revision": 10 * letter}
            yield from self._requests(other, count, outcome)
        yield "goodput_ratio", {"bound": "upper"}, state["ratio"]
        yield "goodput_ratio", {"bound": "lower"}, 0.5
        for depth in ("0", "3"):
            yield "rounds_total", {"depth": depth}, count * (1 if depth == state["depth"] else 0.1)
        yield "suspended", {"reason": "ProfileDrifted"}, state["suspended"]

    def _requests(self, pod, count, unserved):
        counts = dict.fromkeys(("refused", "shed", "failed", "cancelled"), 0)
        for outcome, value in (counts | {unserved: count / 10} | {"completed": count}).items():
            yield "requests_total", pod | {"outcome": outcome}, value

    def _of_release(self, state):
        yield "release_ready", {}, state["ready"] and not (state.get("dies") and self.has_trouble)
        if "latched" in state and self.leads:  # Its alert must outlast the leader.
            yield "release_latched", {"trigger": state["latched"], "reason": "Why"}, 1
        if "stalled" in state:
            yield "release_stalled", {"reason": state["stalled"]}, 1


@pytest.fixture
def prometheus(tmp_path):
    hurried = re.sub(r'"for": "\w+"', '"for": "1s"', json.dumps(rules()))
    (tmp_path / "rules.yaml").write_text(re.sub(r"\[\d+[mh]\]", "[10s]", hurried))
    exporter, registry = Exporter(), CollectorRegistry()
    registry.register(exporter)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    target = {"targets": [f"127.0.0.1:{server.server_port}"]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "it", "static_configs": [target]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [programs.ensure(programs.PACKAGES) / "prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        yield exporter, f"http://{address}/api/v1"
        process.terminate()
    server.shutdown()


def test_each_alert_fires_for_its_own_trouble_and_is_quiet_otherwise(prometheus):
    exporter, url = prometheus
    seen = {}

    def await_exactly(expected):
        def matches():
            with suppress(requests.RequestException):
                alerts = requests.get(f"{url}/alerts", timeout=10).json()["data"]["alerts"]
                seen.clear()
                seen.update(
                    {(it["labels"].get("release"), it["labels"]["alertname"]): it for it in alerts}
                )
            return {key: it["state"] for key, it in seen.items()} == wanted

        wanted = {(release, f"Specrelease{alert}"): "firing" for release, alert in expected}
        try:
            wait_for("the alerts", matches, 120)
        finally:
            print("They differ in", seen.keys() ^ wanted.keys())

    of_releases = {(name, alert) for name, (_, alert) in RELEASES.items() if alert}
    await_exactly(of_releases - {("down", "NotServing")})
    exporter.has_trouble = True
    await_exactly(of_releases | {(None, alert) for alert in OF_THE_OPERATOR})

    assert {name for _, name in seen} == {it["alert"] for it in rules()["groups"][-1]["rules"]}
    advice = seen["harmed", "SpecreleaseSpeculationBreaksSlo"]["annotations"]["description"]
    assert "kubectl specrelease rollback harmed -n team --to target-only" in advice


def test_the_values_reach_the_rules():
    text = json.dumps(
        rules(
            "monitoring.rules.slo.maxTtftSeconds=7",
            "monitoring.rules.runbookUrl=https://example.com/r",
        )
    )
    assert "${" not in text and "quantile5m > 7 " in text
    assert "https://example.com/r#specreleasestalled" in text


def test_a_namespaced_install_watches_only_its_namespaces():
    values = "monitoring.podMonitors.enabled=true", "watchNamespaces={a,b}"
    _, releases = render("pod-monitors.yaml", *values)
    assert releases["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
