import pytest

from demo.kubectl import Kubectl
from demo.story import ROOT
from specrelease_sandbox.cluster import Sandbox
from tests.end_to_end.operator_log import assert_no_trouble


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
    assert_no_trouble(sandbox)


@pytest.fixture(scope="module")
def kubectl(sandbox):
    return Kubectl(sandbox.env())
