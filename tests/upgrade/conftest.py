import pytest

from hack.support.tiny import write_checkpoint
from tests.upgrade.released import ROOT, Version, install


@pytest.fixture(scope="session")
def old():
    return install()


@pytest.fixture(scope="session")
def new():
    return Version(ROOT / "charts/specrelease")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=512)
