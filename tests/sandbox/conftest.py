import pytest

from tests.sandbox.owned import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("sandbox"))
    with cluster.owner, cluster.hub:
        try:
            assert cluster.owner.stdout.readline() == b"up\n"
            level = "pod-security.kubernetes.io/enforce=privileged"
            cluster.kubectl("label", "namespace", "default", level)
            yield cluster
        finally:
            cluster.owner.kill()
            cluster.sandbox.down()
