from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_runtime.proposers.ngram import Index


def test_what_followed_the_longest_match_is_proposed():
    assert Index().continuation([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 2) == (4, 5)


def test_of_equal_matches_the_latest_wins():
    assert Index().continuation([1, 2, 3, 8, 1, 2, 4, 9, 1, 2], 1) == (4,)


def test_a_repetition_goes_on_past_the_known_tokens():
    assert Index().continuation([1, 2, 1, 2], 5) == (1, 2, 1, 2, 1)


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
