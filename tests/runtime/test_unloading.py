"""A draft model on a GPU: loaded and captured beside live rounds, and then given back."""

import torch

from hack.support.measuring import weight_bytes
from hack.support.tiny import write_checkpoint
from specrelease_api.ladder import Rung
from specrelease_pod.permit import PermitMode
from specrelease_runtime.kernels.memory import release_memory
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers.draft import DraftProposer
from tests.runtime.engines import advance, make_engine, make_request, start
from tests.runtime.kernels.forms import ON_GPU, WITH_CUBLAS, forms, kernels  # noqa: F401

# cuBLAS keeps a workspace for each stream of the thread that loads drafts.
SLACK = {"triton": 2**23, "cublas": 2**27}


@forms(ON_GPU, WITH_CUBLAS)
def test_unloaded_gives_a_draft_s_weights_cache_and_graphs_back(kernels, tmp_path):  # noqa: F811
    folder = write_checkpoint(tmp_path, vocab_size=2**17)
    engine = make_engine(
        load_model(folder, kernels=kernels), depth=4, kv_tokens=2**20, page_tokens=16
    )
    ladder = Ladder(engine, lambda: DraftProposer.load(folder, engine.target))
    release_memory(kernels.device)
    before = torch.cuda.memory_reserved()
    for cycle in range(2):
        while ladder.rung is not Rung.ENABLED:
            ladder.step_toward(Rung.ENABLED)
            assert advance(engine, start(engine, make_request(cycle)), permit=PermitMode.OFF).tokens
            engine.cancel(cycle)
            assert not ladder.obstacle
        assert advance(engine, start(engine, make_request(cycle)), 2).drafts
        engine.cancel(cycle)
        while ladder.step_toward(Rung.UNLOADED):
            pass
        assert ladder.rung is Rung.UNLOADED
        assert ladder.freed_bytes > weight_bytes(engine.target.model) + engine.target.kv.nbytes
        assert torch.cuda.memory_reserved() - before <= SLACK[kernels.name]
