"""The runbook: an entry for each reason code and each alert."""

import yaml

from hack.scripts.pages.markdown import document, wrapped
from hack.support import ROOT
from specrelease_api.reasons import OperatorReason, Reason
from specrelease_api.runbook import RUNBOOK

RULES = ROOT / "charts/specrelease/files/rules.yaml"


def page() -> str:
    intro = (
        "`kubectl specrelease why NAME -n NAMESPACE` prints the entry for a release's last "
        "disable, with its figures. A disable leaves the service running, so there is time to "
        "read. The [reference](reference.md#spectriggers) has the triggers' settings, and "
        "[the gate](gate.md) says what counts as proof."
    )
    kinds = (
        "Each entry begins with its trigger. By default, Correctness and Gate latch the release "
        "at PRIOR_RELEASE. Capacity and Performance suspend a pod at TARGET_ONLY, and latch if "
        "they recur. Those that traffic alone can cause are marked *by load*, and never latch "
        "unless `triggers.recovery.latchOnLoad` is set. Readiness only runs requests at K=0."
    )
    parts = ["# Runbook", wrapped(intro), "## Reason codes", wrapped(kinds)]
    for code, entry in RUNBOOK.items():
        same = (it for it in (*Reason, *OperatorReason) if it == code)
        triggers = " or ".join(it.trigger + " by load" * it.by_load for it in same)
        figures = entry.figures and f"`observedValue` and `threshold` are {entry.figures}."
        about = " ".join(filter(None, (f"*{triggers}.*", entry.meaning, entry.detail, figures)))
        parts += [f"### {code}", wrapped(about), wrapped(entry.advice)]
    parts.append("## Alerts")
    for rule in yaml.safe_load(RULES.read_text())["groups"][-1]["rules"]:
        words = rule["annotations"]
        when = f"after {rule['for']}" if "for" in rule else "at once"
        advice = words["description"].replace("{{ $labels.release }}", "NAME")
        parts += [
            f"### {rule['alert']}",
            wrapped(f"*{rule['labels']['severity'].title()}, {when}.* {words['summary']}"),
            wrapped(advice.replace("{{ $labels.namespace }}", "NAMESPACE")),
        ]
    return document(*parts)
