from dataclasses import replace

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.receipts import Profile
from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.decision import Demand, Why
from specrelease_pod.permit import PermitMode
from specrelease_runtime.certify.keeper import ProfileKeeper
from specrelease_runtime.certify.profiler import Grid, Profiler
from specrelease_runtime.certify.surface import ProfileError, measurements_of, read_profile
from specrelease_runtime.ladder import Ladder
from tests.runtime.engines import (
    decode_plainly,
    finish,
    make_engine,
    make_proposer,
    make_request,
    run,
    start,
)

IDENTITY = (("proposer.method", "ngram"),)
GRID = Grid(((1, 64), (1, 200), (3, 64)), (0, 1, 4), blocks=4, seconds=60)


def profile(engine, grid=GRID, between=lambda: None):
    profiler = Profiler(engine.target, grid)
    profiler.engine.use_proposer(engine.proposer)
    for _ in profiler.run():
        between()
    assert profiler.failure is None
    return profiler


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_every_cell_is_timed_by_stage_in_every_block(target_model, draft_model, method):
    engine = make_engine(target_model, draft_model if method == "draft" else method, 4)
    measured = measurements_of(profile(engine).profile())
    engine.target.pool.check([])
    cells = {(it.batch, it.context, it.depth): it for it in measured.rounds}
    assert set(cells) == {(*shape, depth) for shape in GRID.shapes for depth in GRID.depths}
    for cell in cells.values():
        assert cell.count == 4
        assert list(cell.stages) == ["schedule", "propose", "verify", "accept", "publish"]
        assert 0 < cell.stages["verify"].p50 < cell.total.p50 <= cell.total.p95 <= cell.total.p99
    memory = cells[3, 64, 4].memory
    assert memory.branch_kv_bytes == 3 * 4 * target_model.bytes_per_page(1)
    assert memory.workspace_bytes > cells[3, 64, 0].memory.workspace_bytes
    assert [it.batch for it in measured.support] == [1, 3]


def test_depths_take_turns_in_an_order_that_changes_from_block_to_block(target_model):
    engine = make_engine(target_model, "ngram", 4)
    profiler = Profiler(engine.target, replace(GRID, shapes=((1, 64),), blocks=8))
    profiler.engine.use_proposer(engine.proposer)
    depths = [profiler.engine.policy.depth for _ in profiler.run()]
    blocks = [tuple(depths[at + 1 : at + 4]) for at in range(0, 32, 4)]
    assert {tuple(sorted(it)) for it in blocks} == {GRID.depths}
    assert len(set(blocks)) > 2


def test_a_spent_budget_leaves_the_dearest_shapes_outside_the_support(target_model):
    profiler = profile(make_engine(target_model, "ngram", 4), replace(GRID, seconds=1e-9))
    assert {shape[:2] for shape in profiler.samples} == {(1, 64)}


def test_its_scratch_pages_reach_no_request_then_or_later(target_model, draft_model):
    engine = make_engine(target_model, draft_model, 4, kv_tokens=400)
    request, prompts = make_request(max_tokens=120), set()
    received = start(engine, request)
    profiler = Profiler(engine.target, GRID)
    profiler.engine.use_proposer(engine.proposer)
    for _ in profiler.run():
        prompts |= {it.request.prompt for it in profiler.engine.scheduler}
        for output in engine.step(PermitMode.ON).outputs:
            received[0].extend(output)
    assert finish(engine, received)[0] == decode_plainly(target_model, request)
    same = make_request(1, prompt=min(prompts, key=len))
    assert run(engine, same)[1] == decode_plainly(target_model, same)
    assert engine.scheduler.reused_tokens == 0


def test_a_profile_of_another_bundle_is_refused_by_the_field_that_differs(target_model):
    measured = profile(make_engine(target_model, "ngram", 4, identity=IDENTITY)).profile()
    key = measured.hardware, measured.kernel_build
    assert read_profile(measured, *key, IDENTITY)
    with pytest.raises(ProfileError, match=r"proposer\.method is ngram, not draft"):
        read_profile(measured, *key, (("proposer.method", "draft"),))


def test_a_profile_of_the_first_format_opens_and_holds_for_any_context():
    rounds = [{"batch": 1, "depth": depth, "seconds": 0.01 + depth / 1e4} for depth in (0, 1, 3)]
    stored = Profile(hardware="cpu", kernel_build="build", surface={"rounds": rounds})
    policy = Adaptive(3)
    policy.seed(read_profile(stored, "cpu", "build", IDENTITY))
    assert [policy.choose(Demand(batch, 5000)).depth for batch in (1, 2)] == [3, 0]


def test_a_quarantined_profile_decides_nothing_until_another_has_been_measured(target_model):
    engine = make_engine(target_model, "ngram", 2, max_batch=2)
    given, engine.policy = profile(engine).profile(), Adaptive(2)
    ladder = Ladder(engine, lambda: make_proposer("ngram", engine.target))
    while ladder.rung is not Rung.TARGET_ONLY:
        ladder.step_toward(Rung.TARGET_ONLY)
    keeper = ProfileKeeper(engine, ladder)
    assert keeper.is_due
    keeper.adopt(given)
    first = keeper.generation
    assert not keeper.is_due
    keeper.quarantine()
    keeper.adopt(given)
    assert engine.policy.choose(Demand(1, 50)).why is Why.NO_PROFILE
    while keeper.is_due:
        keeper.step()
    assert engine.policy.choose(Demand(1, 50)).candidates
    assert first != keeper.generation == engine.policy.decision.profile_generation
    assert ladder.engines == [engine]
