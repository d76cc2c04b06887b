"""The chart's alerts in the sandbox's Prometheus, which has no Prometheus Operator to load them."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import yaml

from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import BootPlan, Home
from specrelease_sandbox.tools import run_tool


@dataclass(frozen=True)
class Alert:
    state: str
    """`firing`, or `pending` until it has lasted for long enough."""
    labels: dict[str, str]
    annotations: dict[str, str]

    def __str__(self) -> str:
        """What a pager would show."""
        labels = dict(sorted(self.labels.items()))
        title = f"{labels.pop('alertname')} is {self.state}"
        text = (self.annotations.get(it) for it in ("summary", "description", "runbook_url"))
        where = " ".join(f"{name}={value}" for name, value in labels.items())
        return "\n  ".join(filter(None, (title, where, *text)))


def write_rules(home: Home, chart: Path) -> None:
    chart = chart.resolve()
    values = ["--set=monitoring.rules.enabled=true"]
    if (runbook := chart.parent.parent / "docs/runbook.md").exists():  # Only in a checkout.
        # The chart's schema takes only the URLs that a real pager could open.
        link = f"--set=monitoring.rules.runbookUrl={runbook.as_uri()}"
        values += [link, "--skip-schema-validation"]
    text = run_tool(
        home, "helm", "template", str(chart), "--show-only=templates/rules.yaml", *values
    )
    home.rules.write_text(json.dumps(yaml.safe_load(text)["spec"]))


def load(home: Home, chart: Path) -> None:
    write_rules(home, chart)
    _ask(home, "POST", "/-/reload")


def active(home: Home) -> list[Alert]:
    found = json.loads(_ask(home, "GET", "/api/v1/alerts"))["data"]["alerts"]
    alerts = (Alert(it["state"], it["labels"], it["annotations"]) for it in found)
    return sorted(alerts, key=lambda it: (it.state, str(it)))


def _ask(home: Home, method: str, path: str) -> str:
    # Not urllib, which would send this to the caller's HTTP proxy.
    port = BootPlan.load(home).doors["prometheus"].port
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, path)
            reply = connection.getresponse()
            text = reply.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise SandboxError(f"Prometheus did not answer: {error}") from None
    if reply.status != 200:
        raise SandboxError(f"Prometheus answered {reply.status}: {text.strip()}")
    return text
