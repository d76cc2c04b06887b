import pytest

from tests.operator.stand_in import Cluster, bundle


@pytest.fixture
def cluster():
    return Cluster()


@pytest.fixture
def serving(cluster):
    """One promoted revision."""
    cluster.promote(bundle(1))
    return cluster


@pytest.fixture
def canary(serving):
    """A candidate in its last stage, beside a promoted revision."""
    serving.apply(bundle(2))
    return serving
