import socket
import ssl
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from hack.support.measuring import profile_now
from hack.support.tiny import TOKENIZER_SIZE
from specrelease_api.bundle import Coordination
from specrelease_api.certificates import derive_identity
from specrelease_api.drafter import Drafters
from specrelease_runtime.engine.request import Sampling
from specrelease_runtime.engine.settings import Algorithm, Prefill
from specrelease_runtime.remote.connection import Connection
from specrelease_runtime.remote.envelope import VERSION, Ask
from specrelease_runtime.remote.tally import AskOutcome, Fate
from tests.links import relay
from tests.runtime.engines import (
    NARROW,
    SAMPLINGS,
    advance,
    decode_plainly,
    finish,
    make_engine,
    make_request,
    note_starts,
    run,
    start,
)
from tests.runtime.remote.wire import KEY, PATIENT, RELEASE, Drafter

REQUESTS = [make_request(id_, sampling) for id_, sampling in enumerate(SAMPLINGS)]
BOTH = [Coordination.ORDINARY, Coordination.PARALLEL]


@pytest.fixture
def make_drafter(monkeypatch):
    made = []
    yield lambda model, **more: made.append(Drafter(model, monkeypatch, **more)) or made[-1]
    for drafter in made:
        drafter.stop()


@pytest.fixture
def drafter(make_drafter, draft_model):
    return make_drafter(draft_model)


@pytest.fixture(scope="module")
def plain(target_model):
    return {request.id: decode_plainly(target_model, request) for request in REQUESTS}


def drafts_of(received):
    return {id_: (it.accepted, it.rejected) for id_, it in received.items()}


def tend_until(client, condition):
    give_up_at = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < give_up_at
        client.tend()
        time.sleep(0.005)


def test_ordinary_rounds_get_the_very_drafts_of_a_colocated_model(
    drafter, target_model, draft_model, plain
):
    engine, _ = drafter.target(target_model)
    received = run(engine, *REQUESTS)
    assert received == plain
    colocated = run(make_engine(target_model, draft_model, 3), *REQUESTS)
    assert drafts_of(received) == drafts_of(colocated)


@pytest.mark.parametrize("prefill", [Prefill.LAZY, Prefill.ALWAYS])
def test_parallel_rounds_reuse_some_lookaheads_and_change_no_token(
    drafter, target_model, plain, prefill
):
    engine, client = drafter.target(target_model, Coordination.PARALLEL, prefill=prefill)
    assert run(engine, *REQUESTS) == plain
    assert client.tally.lookaheads[Fate.REUSED] and client.tally.lookaheads[Fate.INVALIDATED]
    assert 0 < client.tally.invalidation < 1


def test_auto_times_both_kinds_of_round_and_changes_no_token(drafter, target_model):
    engine, client = drafter.target(target_model, Coordination.AUTO)
    request = make_request(0, SAMPLINGS[0], max_tokens=110)
    assert run(engine, request) == {0: decode_plainly(target_model, request)}
    assert all(client.tally.rounds[it] for it in BOTH)
    assert 0 <= client.tally.critical_invalidation <= 1


def test_a_drafter_that_is_always_right_has_no_lookahead_invalidated(make_drafter, target_model):
    engine, client = make_drafter(target_model).target(target_model, Coordination.PARALLEL)
    (received,) = run(engine, make_request(0, SAMPLINGS[4], max_tokens=41)).values()
    assert (received.accepted, received.rejected) == (30, 0)
    assert client.tally.lookaheads == Counter({Fate.REUSED: 9, Fate.CANCELLED: 1})


@pytest.mark.parametrize("coordination", BOTH)
def test_targets_share_a_drafter_whose_cache_is_too_small_for_both(
    make_drafter, target_model, draft_model, plain, coordination
):
    drafter = make_drafter(draft_model, kv_tokens=128)
    engines = [drafter.target(target_model, coordination)[0] for _ in range(2)]
    # The second gives the first's IDs to other requests.
    others = [make_request(it.id, it.sampling, prompt=(40 + it.id, 41, 42)) for it in REQUESTS]
    received = [start(engines[0], *REQUESTS), start(engines[1], *others)]
    while any(len(engine.scheduler) for engine in engines):
        for engine, into in zip(engines, received, strict=True):
            advance(engine, into)
    assert received == [plain, {it.id: decode_plainly(target_model, it) for it in others}]
    assert all(sum(it.accepted for it in into.values()) for into in received)
    drafter.quiesce()
    assert len(drafter.drafting) == 0
    drafter.drafting.pool.check([])


def each_result(**changes):
    def tamper(answer):
        results = tuple(it.model_copy(update=changes) for it in answer.results)
        return [answer.model_copy(update={"results": results})]

    return tamper


@pytest.mark.parametrize("coordination", BOTH)
@pytest.mark.parametrize(
    ("tamper", "counted_as"),
    [
        (lambda answer: ["{"], AskOutcome.MALFORMED),
        (lambda answer: [answer.model_copy(update={"results": ()})], AskOutcome.MALFORMED),
        (each_result(proposal_tokens=(TOKENIZER_SIZE,)), AskOutcome.MALFORMED),
        (each_result(proposal_tokens=(-1,)), AskOutcome.MALFORMED),
        (each_result(proposal_tokens=(10,) * 9), AskOutcome.MALFORMED),
        (each_result(proposal_probabilities=[0.5]), AskOutcome.MALFORMED),
        (each_result(request_id=77), AskOutcome.MALFORMED),
        (lambda answer: [" " * (2 << 20)], AskOutcome.DISCONNECTED),
        (each_result(base_state_generation=999), None),
        (each_result(prefix_digest="0"), None),
    ],
)
def test_a_malformed_or_stale_answer_leaves_its_round_at_depth_zero(
    drafter, target_model, plain, coordination, tamper, counted_as
):
    engine, client = drafter.target(target_model, coordination)
    drafter.tamper = tamper
    received = run(engine, *REQUESTS)
    assert received == plain and set(drafts_of(received).values()) == {(0, 0)}
    assert client.tally.asks[counted_as] if counted_as else client.tally.stale
    assert counted_as is not AskOutcome.MALFORMED or client.overload()


@pytest.mark.parametrize("coordination", BOTH)
def test_duplicates_and_answers_from_before_a_disable_change_not_even_the_drafts(
    drafter, target_model, plain, coordination
):
    untouched = run(drafter.target(target_model, coordination)[0], *REQUESTS)
    engine, client = drafter.target(target_model, coordination)

    def tamper(answer):
        (wrong,) = each_result(proposal_tokens=(99,))(answer)
        return [wrong.model_copy(update={"disable_count": 7}), answer, wrong]

    drafter.tamper = tamper
    received = run(engine, *REQUESTS)
    assert received == plain and drafts_of(received) == drafts_of(untouched)
    assert client.tally.stale > client.tally.asks[AskOutcome.ANSWERED] > 0


def test_what_was_asked_before_a_disable_is_not_used_after_it(make_drafter, target_model):
    engine, client = make_drafter(target_model).target(target_model, Coordination.PARALLEL)
    received = start(engine, REQUESTS[1])
    assert advance(engine, received, 3).drafts
    client.enter(1)
    assert not advance(engine, received).drafts and client.tally.stale == 1
    assert advance(engine, received).drafts


@pytest.mark.parametrize("coordination", BOTH)
def test_a_stalled_drafter_costs_one_deadline_and_its_late_answer_is_dropped(
    drafter, target_model, plain, coordination
):
    engine, client = drafter.target(target_model, coordination)
    received = start(engine, *REQUESTS)
    advance(engine, received)
    client.deadline_seconds = 0.01
    with drafter.stalled():
        assert not any(advance(engine, received).drafts for _ in range(6))
    assert client.tally.asks == {AskOutcome.TIMEOUT: 1}
    client.deadline_seconds = PATIENT
    tend_until(client, lambda: client.tally.stale)
    assert finish(engine, received) == plain
    assert sum(it.accepted for it in received.values()) and not client.overload()


def test_a_lost_drafter_is_an_overload_and_a_new_link_starts_afresh(drafter, target_model, plain):
    engine, client = drafter.target(target_model)
    received = start(engine, *REQUESTS)
    assert advance(engine, received, 2).drafts
    drafter.quiesce()
    assert not advance(engine, received).drafts
    client.deadline_seconds = 0.01
    tend_until(client, client.overload)
    assert "no drafter has answered" in client.overload().message and not client.is_clear
    client.deadline_seconds = PATIENT
    drafter.desk.open(drafter.drafting)
    tend_until(client, lambda: client.is_clear)
    assert advance(engine, received, 2).drafts and not client.overload()
    assert finish(engine, received) == plain


@pytest.mark.parametrize("outcome", [AskOutcome.ANSWERED, AskOutcome.TIMEOUT])
def test_a_probe_is_judged_by_when_its_answer_came_and_not_by_when_it_was_read(drafter, outcome):
    client, go_on = drafter.client(), threading.Event()
    client.deadline_seconds = 2 if outcome is AskOutcome.ANSWERED else 0.05
    if outcome is AskOutcome.TIMEOUT:
        drafter.loop.call_soon_threadsafe(go_on.wait)
    client.tend()
    time.sleep(client.deadline_seconds + 0.05)  # The deadline itself is what must pass.
    go_on.set()
    assert client._connection.is_readable_by(time.monotonic() + PATIENT)
    client.collect()
    assert client.tally.asks == {outcome: 1}


def test_a_spare_takes_over_with_no_overload_and_a_new_deal_moves_the_link_back(
    drafter, make_drafter, target_model, draft_model, plain
):
    spare = make_drafter(draft_model)
    engine, client = drafter.target(target_model)
    client.follow(Drafters(key=KEY, addresses=(drafter.address, spare.address)))
    received = start(engine, *REQUESTS)
    advance(engine, received, 2)
    drafter.quiesce()
    tend_until(client, lambda: client.link_number and client.can_ask)
    assert advance(engine, received).drafts and len(spare.drafting) and not client.overload()

    drafter.desk.open(drafter.drafting)
    client.follow(Drafters(key=KEY, addresses=(spare.address,)))
    assert client.can_ask
    client.follow(Drafters(key=KEY, addresses=(drafter.address, spare.address)))
    tend_until(client, lambda: client.can_ask)
    assert advance(engine, received).drafts and len(drafter.drafting)
    assert finish(engine, received) == plain


def test_rejection_sampling_keeps_the_targets_distribution(drafter, target_model):
    def third_tokens(engine):
        samplings = (Sampling(seed, 1.0, logit_bias=NARROW) for seed in range(600))
        requests = [make_request(it.seed, it, 4, prompt=(20, 21)) for it in samplings]
        received = run(engine, *requests).values()
        return Counter(it.tokens[2] for it in received), sum(it.accepted for it in received)

    engine, _ = drafter.target(target_model, algorithm=Algorithm.REJECTION)
    (found, accepted), (expected, _) = map(third_tokens, (engine, make_engine(target_model)))
    assert accepted and all(abs(found[token] - expected[token]) < 50 for token, _ in NARROW)


def test_the_profiler_times_a_drafter_that_has_read_no_prompt(drafter, target_model):
    engine, client = drafter.target(target_model, max_batch=2)
    assert max(point.depth for point in profile_now(engine.target, engine.proposer)) == 3
    assert client.tally.asks.keys() == {AskOutcome.ANSWERED} and not client.tally.stale


@pytest.mark.parametrize(
    ("other", "why"),
    [({"key": "another"}, "has another key"), ({"release": "sha256:2"}, "OtherRelease")],
)
def test_only_a_target_with_the_key_and_the_release_is_served(drafter, other, why):
    with pytest.raises(ConnectionError, match=why):
        drafter.client(**other)


@pytest.mark.parametrize("stranger", ["plain text", "no certificate", "another key", "a drafter"])
def test_a_drafter_answers_nobody_but_its_targets(drafter, stranger):
    own = derive_identity(KEY.encode(), "drafter")
    tls = ssl.create_default_context(cadata=own.certificate)
    tls.check_hostname = False
    identities = {"another key": derive_identity(b"other", "target"), "a drafter": own}
    if stranger in identities:
        tls = identities[stranger].dialling(own.certificate)
    tls.set_alpn_protocols([f"specrelease-drafter/{VERSION}"])
    ask = Ask(manifest_hash=RELEASE, disable_count=0, target_iteration=0, deadline_ms=1000)
    text = ask.model_dump_json().encode()
    with (
        socket.create_connection(("127.0.0.1", drafter.address.port), PATIENT) as bare,
        suppress(ConnectionError, ssl.SSLError),
        bare if stranger == "plain text" else tls.wrap_socket(bare) as link,
    ):
        link.sendall(len(text).to_bytes(4) + text)
        assert link.recv(100) == b""
    assert drafter.desk.registry.get_sample_value("specrelease_drafter_refused_links_total") == 1


def test_the_wire_shows_no_key_ask_or_answer(drafter):
    with relay(drafter.address.port) as (port, seen):
        Connection(drafter.address.replace(port=port), KEY, RELEASE).close()
    assert seen and not any(it.encode() in seen for it in (KEY, RELEASE, "target_iteration"))


@pytest.mark.parametrize(("salts", "reused"), [("aa", True), ("ab", False), ((None, None), False)])
def test_the_drafter_reuses_a_prefix_only_under_the_same_salt(
    drafter, target_model, draft_model, monkeypatch, salts, reused
):
    starts = note_starts(draft_model, monkeypatch)
    engine, _ = drafter.target(target_model)
    for id_, salt in enumerate(salts):
        starts.clear()
        run(engine, make_request(id_, prompt=range(20, 61), max_tokens=6, cache_salt=salt))
    assert bool(starts[0]) is reused
