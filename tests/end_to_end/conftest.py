import json

import pytest

from hack.support.cluster import CHART, checked_sandbox
from hack.support.kubectl import Kubectl, wait_for

BUDGETED = {"team": "budgeted"}
"""The labels that the namespace's own disruption budget selects."""


def create(kubectl, kind, name, api_version="v1", **spec):
    document = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    kubectl("create", "-f", "-", stdin=json.dumps(document))


def apply(kubectl, api_version, kind, name, **spec):
    document = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    kubectl("apply", "-f", "-", stdin=json.dumps(document))


def restrict(kubectl):
    """Gives the namespace what a team's usually has."""
    usual = {"cpu": "1", "memory": "2Gi"}
    limits = {"type": "Container", "min": {"memory": "512Mi"}, "default": usual}
    create(kubectl, "LimitRange", "team", limits=[limits])
    hard = {
        "requests.cpu": 64,
        "limits.cpu": 64,
        "requests.memory": "128Gi",
        "limits.memory": "128Gi",
    }
    create(kubectl, "ResourceQuota", "team", hard=hard)
    budget = {"selector": {"matchLabels": BUDGETED}, "maxUnavailable": 1}
    create(kubectl, "PodDisruptionBudget", "team", "policy/v1", **budget)
    wait_for("the quota", lambda: kubectl.get("quota", "team")["status"])


@pytest.fixture(scope="session")
def chart():
    return CHART


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, chart):
    with checked_sandbox(tmp_path_factory.mktemp("sandbox"), chart) as sandbox:
        restrict(Kubectl(sandbox.env()))
        yield sandbox


@pytest.fixture(scope="module")
def kubectl(sandbox):
    return Kubectl(sandbox.env())
