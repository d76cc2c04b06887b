import threading
import time

import pytest

from hack.support.tiny import write_checkpoint
from specrelease_api.ladder import LADDER, Rung
from specrelease_pod.permit import PermitMode
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer
from tests.runtime.engines import advance, decode_plainly, finish, make_engine, make_request, start


@pytest.fixture
def engine(target_model):
    return make_engine(target_model, depth=4)


def walk(ladder, goal):
    rungs = []
    while (moved := ladder.step_toward(goal)) or ladder.is_loading:
        rungs += [ladder.rung] if moved else []
        time.sleep(0.001)
    return rungs


def test_each_rung_is_passed_in_order_both_ways_and_the_memory_comes_back(engine, tmp_path):
    folder = write_checkpoint(tmp_path, hidden_size=512, intermediate_size=4096)
    ladder = Ladder(engine, lambda: DraftProposer.load(folder, engine.target))
    held = (folder / "model.safetensors").stat().st_size * 12 / 16  # In 12 bits a weight.
    request = make_request(max_tokens=60)
    received = start(engine, request)
    for _ in range(2):
        assert walk(ladder, Rung.ENABLED) == list(reversed(LADDER[:4]))
        assert advance(engine, received, 3).drafts
        assert walk(ladder, Rung.UNLOADED) == list(LADDER[1:5])
        assert ladder.freed_bytes > 0.9 * held
    assert finish(engine, received)[0] == decode_plainly(engine.target.model, request)


def test_a_quiesced_proposer_is_never_asked_even_if_a_round_were_permitted(engine):
    ladder = Ladder(engine, lambda: DraftProposer(engine.target.model, engine.target))
    walk(ladder, Rung.ENABLED)
    received = start(engine, make_request())
    assert advance(engine, received, 2).drafts
    walk(ladder, Rung.PROPOSER_QUIESCED)
    assert not advance(engine, received, permit=PermitMode.ON).drafts


def test_rounds_go_on_while_a_proposer_loads_and_unloaded_waits_for_it(engine):
    loaded = threading.Event()
    ladder = Ladder(engine, lambda: loaded.wait() and NgramProposer())
    try:
        ladder.step_toward(Rung.ENABLED)
        assert not ladder.step_toward(Rung.ENABLED)
        assert len(finish(engine, start(engine, make_request()))[0].tokens) == 24
        assert not ladder.step_toward(Rung.UNLOADED)
        assert ladder.rung is Rung.PROPOSER_QUIESCED
    finally:
        loaded.set()
    assert walk(ladder, Rung.UNLOADED) == [Rung.UNLOADED]


def test_a_failure_to_load_is_an_obstacle_and_is_not_tried_again_at_once(engine):
    attempts = []

    def load():
        attempts.append(1)
        if len(attempts) == 1:
            raise OSError("the disk is gone")

    ladder = Ladder(engine, load)
    for _ in range(3):
        walk(ladder, Rung.ENABLED)
    assert (ladder.rung, len(attempts)) == (Rung.UNLOADED, 1)
    assert "the disk is gone" in ladder.obstacle
    walk(ladder, Rung.UNLOADED)
    walk(ladder, Rung.ENABLED)
    assert (ladder.rung, ladder.obstacle) == (Rung.ENABLED, None)


def test_unloaded_is_not_claimed_while_anything_holds_the_proposer(engine):
    held = [NgramProposer()]
    ladder = Ladder(engine, lambda: held[0])
    walk(ladder, Rung.ENABLED)
    assert walk(ladder, Rung.UNLOADED)[-1] is Rung.PROPOSER_QUIESCED
    assert "still in use" in ladder.obstacle
    held.clear()
    assert (walk(ladder, Rung.UNLOADED), ladder.obstacle) == ([Rung.UNLOADED], None)
