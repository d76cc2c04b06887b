from specrelease_runtime.engine.ledger import CacheState, DraftVerdict, apply, settle
from specrelease_runtime.engine.pages import PagePool
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.scheduler import Scheduler


def scheduler_of(*prompts, pages=100, max_batch=8, prefill_rows=100):
    scheduler = Scheduler(PagePool(pages, 4), max_batch, prefill_rows)
    for id_, length in enumerate(prompts):
        scheduler.add(Request(id_, (id_,) * length, max_tokens=50))
    return scheduler


def play(scheduler):
    """One round at K=0: the rows that each request read."""
    plan = scheduler.schedule()
    for entry in plan:
        verdict = DraftVerdict((9,) if entry.samples else ())
        apply(entry.ledger, settle(entry.ledger, entry.rows, (), 0, verdict))
    return {entry.ledger.request.id: entry.rows for entry in plan}


def test_a_long_prompt_is_read_in_chunks_while_others_decode():
    scheduler = scheduler_of(3, 20, prefill_rows=8)
    rounds = [play(scheduler) for _ in range(4)]
    assert rounds == [{0: 3, 1: 5}, {0: 1, 1: 8}, {0: 1, 1: 7}, {0: 1, 1: 1}]


def test_a_full_batch_takes_the_more_urgent_first():
    scheduler = scheduler_of(3, 3, 3, max_batch=2)
    assert list(play(scheduler)) == [0, 1]
    scheduler.add(Request(3, (3,), max_tokens=5, priority=-1))
    assert list(play(scheduler)) == [3, 0]


def test_the_youngest_request_is_preempted_and_resumes_from_its_tokens():
    scheduler = scheduler_of(4, 4, pages=3)
    play(scheduler)
    assert play(scheduler) == {0: 1}
    assert scheduler.find(1).state is CacheState.PREEMPTED
    scheduler.remove(scheduler.find(0))
    assert play(scheduler) == {1: 5}


def test_drafts_take_only_the_pages_that_ordinary_tokens_leave():
    scheduler = scheduler_of(2, 3, pages=3)
    play(scheduler)
    plan = scheduler.deepen(scheduler.schedule(), 8)
    assert [entry.depth for entry in plan] == [1, 4]
    assert scheduler.preemptions == 0


def test_no_draft_is_planned_for_a_prompt_or_past_the_output_limit():
    scheduler = scheduler_of()
    scheduler.add(Request(0, (1, 2), max_tokens=4))
    play(scheduler)
    scheduler.add(Request(1, (1, 2), max_tokens=40))
    assert [entry.depth for entry in scheduler.deepen(scheduler.schedule(), 8)] == [2, 0]


def test_scarce_rows_go_to_the_drafts_most_likely_to_become_tokens():
    scheduler = scheduler_of(3, 3, 3)
    play(scheduler)
    rates = [0.1, 0.9, 0.7]

    def chances_of(ledger):
        return [rates[ledger.request.id] ** depth for depth in range(1, 5)]

    plan = scheduler.deepen(scheduler.schedule(), 4, room=4, chances_of=chances_of)
    assert [(entry.rows, entry.depth) for entry in plan] == [(1, 0), (1, 3), (1, 1)]


def test_rejected_rows_are_charged_to_their_request_which_then_yields_to_its_equals():
    scheduler = scheduler_of(3, 3)
    play(scheduler)
    first = scheduler.find(0)
    apply(first, settle(first, 1, (7, 7), len(first.tokens), DraftVerdict((9,))))
    assert [it.wasted_rows for it in scheduler] == [2, 0]
    assert [entry.depth for entry in scheduler.deepen(scheduler.schedule(), 4, room=1)] == [0, 1]


def test_the_demand_has_the_room_that_pages_leave_and_is_crowded_near_the_cap():
    scheduler = scheduler_of(2, 6, pages=5, max_batch=3)
    play(scheduler)
    assert scheduler.demand(scheduler.schedule(), 100) == (2, 5, 0, 10, False)
    scheduler.add(Request(2, (1, 2, 3), max_tokens=5))
    assert scheduler.demand(scheduler.schedule(), 4) == (2, 5, 3, 4, True)


def test_a_short_prompt_does_not_wait_for_a_long_one_and_neither_starves():
    scheduler = scheduler_of(60, 40, 2, prefill_rows=8)
    assert [play(scheduler) for _ in range(2)] == [{0: 4, 1: 2, 2: 2}, {0: 4, 1: 4, 2: 1}]


def test_prompts_of_one_length_are_read_in_turn():
    assert play(scheduler_of(20, 20, 20, prefill_rows=8)) == {0: 8}


def test_a_short_prompt_that_stepped_back_gets_no_share():
    scheduler = scheduler_of(20, prefill_rows=8)
    scheduler.add(Request(1, (1, 1), max_tokens=5, priority=1))
    assert play(scheduler) == {0: 8}


def test_a_prefix_is_read_once_and_a_prompt_is_as_short_as_what_the_cache_lacks():
    pool = PagePool(100, 4)
    scheduler = Scheduler(pool, 8, 8)
    first = scheduler.add(Request(0, (7,) * 16 + (8,) * 20, max_tokens=5))
    scheduler.add(Request(1, (7,) * 16 + (9,) * 2, max_tokens=5))
    rounds = []
    for _ in range(3):
        rounds.append(play(scheduler))
        pool.offer_prefix(first.table, first.tokens, first.target_length)
    assert rounds == [{0: 8}, {0: 8}, {0: 6, 1: 2}]
