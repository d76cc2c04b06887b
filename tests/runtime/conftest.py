import pytest

from hack.support.tiny import write_checkpoint
from specrelease_runtime.model.decoder import load_model

# Long enough that a stream stays open for as long as any test needs it to.
ENDLESS_CONTEXT = 65536


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return write_checkpoint(folder, seed=1, max_position_embeddings=ENDLESS_CONTEXT)


@pytest.fixture(scope="session")
def draft_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return write_checkpoint(folder, seed=1, noise=0.1, max_position_embeddings=ENDLESS_CONTEXT)


@pytest.fixture(scope="session")
def target_model(target_folder):
    return load_model(target_folder, max_positions=256)


@pytest.fixture(scope="session")
def draft_model(draft_folder, target_model):
    return load_model(draft_folder, kernels=target_model.kernels, max_positions=256)
