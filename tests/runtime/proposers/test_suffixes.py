import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_runtime.proposers.suffixes import SuffixIndex


@settings(derandomize=True, deadline=None)
@given(st.text("abc", max_size=40))
def test_the_match_is_the_longest_ending_that_occurred_before(text):
    index = SuffixIndex()
    for size, letter in enumerate(text, 1):
        index.append(ord(letter))
        ending = next(text[at:size] for at in range(size + 1) if text[at:size] in text[: size - 1])
        assert index.match_length == len(ending)
        assert index.match_end < size
        assert text[: index.match_end].endswith(ending)


@pytest.mark.parametrize("vocabulary", [1, 2, 500])
def test_a_token_takes_no_more_steps_in_a_long_context_than_in_a_short_one(vocabulary):
    def steps(context):
        index, chance, events = SuffixIndex(), random.Random(0), []
        tokens = [chance.randrange(vocabulary) for _ in range(context + 500)]
        for token in tokens[:context]:
            index.append(token)

        def count(frame, event, argument):
            events.append(event)
            return count

        before = sys.gettrace()
        sys.settrace(count)
        for token in tokens[context:]:
            index.append(token)
        sys.settrace(before)
        return len(events)

    assert steps(50_000) < 1.5 * steps(500)
