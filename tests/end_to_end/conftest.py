import pytest

from hack.support.cluster import CHART, checked_sandbox
from hack.support.kubectl import Kubectl


@pytest.fixture(scope="session")
def chart():
    return CHART


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory, chart):
    with checked_sandbox(tmp_path_factory.mktemp("sandbox"), chart) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def kubectl(sandbox):
    return Kubectl(sandbox.env())
