import pytest

from demo.kubectl import Kubectl
from demo.story import ROOT
from specrelease_sandbox.cluster import Sandbox


@pytest.fixture(scope="session")
def chart():
    return ROOT / "charts/specrelease"


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, chart):
    """The operator runs in it as a pod, under the chart's own service account."""
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(chart, detach=False)
    yield sandbox
    sandbox.down()
    logs = "".join(path.read_text() for path in sandbox.logs.glob("pods/specrelease-system_*"))
    assert "leading in term" in logs
    assert "Traceback" not in logs and "cannot write" not in logs, logs


@pytest.fixture(scope="module")
def kubectl(sandbox):
    return Kubectl(sandbox.env())
