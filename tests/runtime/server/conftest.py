import pytest

from tests.runtime.pods import eventually
from tests.runtime.server.served import client_of, is_idle, serving


@pytest.fixture(scope="module")
def speculating(target_folder, draft_folder, tmp_path_factory):
    limits = ("--max-batch", 4, "--max-queue", 2, "--max-body-bytes", 100_000)
    flags = ("--proposer", draft_folder, "--depth", 4, "--audit-percent", 100, *limits)
    with serving(tmp_path_factory.mktemp("a"), "--target", target_folder, *flags) as server:
        yield server


@pytest.fixture
async def server(speculating):
    await speculating.ready()
    yield speculating
    await eventually(lambda: is_idle(speculating))
    assert await speculating.metric("rung", rung="ENABLED") == 1


@pytest.fixture
async def client(server):
    async with client_of(server) as client:
        yield client
