from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_runtime.proposers import ngram
from specrelease_runtime.proposers.ngram import Index
from tests.runtime.engines import advance, decode_plainly, finish, make_engine, make_request, start


def test_what_followed_the_longest_match_is_proposed():
    assert Index().continuation([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 2) == (4, 5)


def test_of_equal_matches_the_latest_wins():
    assert Index().continuation([1, 2, 3, 8, 1, 2, 4, 9, 1, 2], 1) == (4,)


def test_a_repetition_goes_on_past_the_known_tokens():
    assert Index().continuation([1, 2, 1, 2], 5) == (1, 2, 1, 2, 1)


def test_a_long_match_beats_a_later_short_one():
    shared = [*range(10, 30)]
    assert Index().continuation([1, *shared, 7, 2, *shared, 8, 1, *shared], 1) == (7,)


def test_with_a_confidence_floor_a_longer_match_earns_more_drafts():
    text = [*range(100)]
    lengths = [len(Index(0.08).continuation([*text, *text[:size]], 16)) for size in (0, 1, 3, 20)]
    assert lengths == [0, 3, 8, 16]


def test_a_long_prompt_is_read_over_several_rounds(target_model, monkeypatch):
    monkeypatch.setattr(ngram, "_BACKFILL_TOKENS", 20)
    engine, request = make_engine(target_model, "ngram", 2), make_request(prompt=[10, 11] * 30)
    received = start(engine, request)
    advance(engine, received, 3)
    assert engine.scheduler.find(0).draft_length == 46
    assert finish(engine, received)[0] == decode_plainly(target_model, request)
    assert received[0].accepted


def test_new_text_gets_no_proposal():
    assert Index().continuation([1, 2, 3, 2], 5) == ()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=12))
def test_an_index_built_round_by_round_equals_one_built_at_once(rounds):
    index, tokens = Index(), []
    for more in rounds:
        tokens += more
        assert index.continuation(tokens, 4) == Index().continuation(tokens, 4)


def test_a_round_reads_no_more_of_a_long_context_than_of_a_short_one():
    class Counting(list):
        reads = 0

        def __getitem__(self, key):
            self.reads += 1
            return super().__getitem__(key)

    def reads(length):
        index, tokens = Index(), Counting(range(length))
        index.continuation(tokens, 4)
        tokens.reads = 0
        tokens.append(0)
        index.continuation(tokens, 4)
        return tokens.reads

    assert reads(5000) == reads(20)
