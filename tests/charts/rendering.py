"""The chart, as the real Helm renders it."""

import subprocess

import yaml

from specrelease_sandbox import programs
from tests.manual import ROOT


def render(template, *values, chart=ROOT / "charts/specrelease"):
    helm = programs.ensure(programs.PACKAGES) / "helm"
    command = [helm, "template", chart, f"--show-only=templates/{template}"]
    done = subprocess.run([*command, *(f"--set={it}" for it in values)], capture_output=True)
    assert not done.returncode, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def rules(*values):
    return render("rules.yaml", "monitoring.rules.enabled=true", *values)[0]["spec"]
