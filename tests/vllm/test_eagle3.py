"""Our engine drafts what vLLM drafts from the same EAGLE-3 head."""

import json
import subprocess
from pathlib import Path

import pytest

from hack.support.heads import trained_head
from hack.support.hub import fetch
from hack.support.tiny import write_checkpoint, write_head
from hack.support.vllm import environment
from specrelease_evidence.built_in import BUILT_IN
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.settings import Prefill
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers.eagle3 import Eagle3Proposer, Head
from specrelease_runtime.server.text import Text
from tests.runtime.engines import make_engine, run

pytestmark = pytest.mark.timeout(1800)
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = "eagle_aux_hidden_state_layer_ids"
HEADS = {
    "original": {"layout": "pickled", "words": 100},
    "SpecForge": {"eagle_config": {TAPS: [1, 3, 6]}, "fc_norm": True, "norm_output": True},
    "speculators": {"layout": "speculators", "words": 100, "norm_before_fc": True, TAPS: [0, 4, 8]},
}


def compare(vllm, target, head, prompts, folder):
    """How many proposals were compared, and how many of their drafts were accepted."""
    script, out = Path(__file__).with_name("drafting.py"), folder / "drafts.json"
    command = [vllm / "python", "-P", script, target, head, json.dumps(prompts), out]
    env = environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    subprocess.run(command, env=env, cwd=folder, check=True)
    theirs = {tuple(tokens): tuple(drafts) for tokens, drafts in json.loads(out.read_text())}

    model, ours = load_model(target, max_positions=256), {}
    engine = make_engine(model, depth=4, prefill=Prefill.PROMPTS, vocabulary=None, prefill_rows=512)

    class Recording(Eagle3Proposer):
        def propose(self, entries):
            proposals = super().propose(entries)
            for entry, proposal in zip(entries, proposals, strict=True):
                if len(proposal.drafts) == 4:
                    ours[tuple(entry.ledger.tokens)] = proposal.drafts
            return proposals

    engine.use_proposer(Recording(Head(head, engine.target), engine.target))
    received = run(engine, *(Request(id_, tuple(it), 32) for id_, it in enumerate(prompts)))
    assert ours == {tokens: theirs.get(tokens) for tokens in ours}
    accepted = sum(it.accepted for it in received.values())
    print(f"{len(ours)} proposals of 4 drafts are equal, and {accepted} drafts were accepted")
    return len(ours), accepted


@pytest.mark.parametrize("kind", HEADS)
def test_with_random_weights_in_each_published_layout(vllm, tmp_path, kind):
    shape = {"num_hidden_layers": 8, "hidden_size": 128, "head_dim": 64, "dtype": "float32"}
    target = write_checkpoint(tmp_path / "target", **shape)
    head = write_head(tmp_path / "head", target, **HEADS[kind])
    prompts = [list(range(first, first + length)) for first, length in ((9, 3), (50, 16), (70, 41))]
    assert compare(vllm, target, head, prompts, tmp_path)[0] > 60


@pytest.mark.model
def test_with_a_trained_head_whose_drafts_are_accepted(vllm, tmp_path):
    text = Text(target := fetch(REAL))
    chats = (text.template.render(it.content, {}) for it in BUILT_IN)
    prompts = [text.encode(it, add_special_tokens=False) for it in chats]
    prompts = [it for it in prompts if len(it) < 128][:6]
    assert min(compare(vllm, target, trained_head(REAL), prompts, tmp_path)) > 30
