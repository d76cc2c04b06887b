import json
import re

from specrelease_cli.sandbox import CHART
from specrelease_sandbox import alerts, programs
from specrelease_sandbox.home import Home
from tests.manual import ROOT


def test_every_alert_of_the_chart_is_written_with_a_link_to_its_entry(tmp_path):
    home, runbook = Home(tmp_path), ROOT.resolve() / "docs/runbook.md"
    home.tools.mkdir(parents=True)
    (home.tools / "helm").symlink_to(programs.ensure(programs.PACKAGES) / "helm")
    alerts.write_rules(home, CHART)
    rules = json.loads(home.rules.read_text())["groups"][-1]["rules"]
    entries = re.findall(r"^### (Specrelease\w+)", runbook.read_text(), re.M)
    links = [it["annotations"]["runbook_url"] for it in rules]
    assert links and links == [f"{runbook.as_uri()}#{it.lower()}" for it in entries]


def test_an_alert_reads_as_on_a_pager():
    labels = {"release": "chat", "alertname": "Down", "namespace": "team"}
    alert = alerts.Alert("firing", labels, {"description": "Mend it.", "summary": "It is down."})
    assert str(alert) == "Down is firing\n  namespace=team release=chat\n  It is down.\n  Mend it."
