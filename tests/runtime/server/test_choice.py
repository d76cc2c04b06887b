import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from tokenizers.decoders import DecodeStream

from hack.support.tiny import EOS_TOKEN
from specrelease_runtime.engine.request import Finish, Logprobs, Output
from specrelease_runtime.server.choice import Choice
from specrelease_runtime.server.text import Text


@pytest.fixture(scope="module")
def text(target_folder):
    return Text(target_folder)


def feed(choice, tokens, sizes, finish=Finish.LENGTH):
    """In rounds of these sizes, over and over; all but a round's last token are drafts."""
    deltas, place = [], 0
    while not choice.finish:
        block = tuple(tokens[place : place + sizes[len(deltas) % len(sizes)]])
        logprobs = tuple(Logprobs(-place - it) for it in range(len(block)))
        place += len(block)
        ended = finish if place == len(tokens) else None
        deltas.append(choice.add(Output(0, block, len(block) - 1, 0, logprobs, ended)))
    return deltas


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    output=st.text("ab é語🙂", min_size=1, max_size=20),
    stops=st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=3),
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=4),
)
def test_text_count_and_logprobs_are_cut_at_one_point_whatever_the_blocks(
    text, output, stops, sizes
):
    read = next(
        (output[:end] for end in range(len(output) + 1) if output[:end].endswith(tuple(stops))),
        None,
    )
    expected = output if read is None else read[: min(read.find(it) for it in stops if it in read)]
    count = len((read or output).encode())

    choice = Choice(0, text.tokenizer, stops)
    deltas = feed(choice, text.encode(output, add_special_tokens=False), sizes)
    assert "".join(delta.text for delta in deltas) == expected
    assert (choice.tokens, choice.finish) == (count, Finish.LENGTH if read is None else Finish.STOP)
    logprobs = [it.logprobs.chosen for delta in deltas for it in delta.scored]
    assert logprobs == [-place for place in range(count)]
    for delta in deltas[:-1]:
        assert b"".join(text.token_bytes(it.token) for it in delta.scored) == delta.text.encode()


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize(
    ("stops", "shown", "expected"),
    [
        (["<|im_start|>"], (), ("a", 2, "stop")),
        (["a<|im_start|>b"], (), ("", 3, "stop")),
        (["<|im_start|>b<|endoftext|>"], (), ("a", 4, "stop")),
        (["<|im_start|>x"], (), ("abc", 5, "length")),
        (["im_start", "<"], (), ("abc", 5, "length")),
        (["bc"], (), ("a", 5, "stop")),
        ([], range(3), ("a<|im_start|>b<|endoftext|>c", 5, "length")),
        (["endof"], range(3), ("a<|im_start|>b<|", 4, "stop")),
    ],
)
def test_a_stop_string_sees_the_special_tokens_that_it_spells(text, size, stops, shown, expected):
    choice = Choice(0, text.tokenizer, stops, shown=shown)
    tokens = text.encode("a<|im_start|>b<|endoftext|>c", add_special_tokens=False)
    written = "".join(delta.text for delta in feed(choice, tokens, [size]))
    assert (written, choice.tokens, choice.finish) == expected


def test_a_token_is_not_sent_in_part_when_its_score_is_wanted():
    tokenizer = Tokenizer(models.BPE({"Ġfour": 0, ",": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    deltas = feed(Choice(0, tokenizer, ["four!"]), [0, 1, 1], [1])
    assert [(it.text, len(it.scored)) for it in deltas] == [("", 0), (" four,", 2), (",", 1)]


def test_drafts_past_a_stop_string_are_not_counted_as_accepted(text):
    choice = Choice(0, text.tokenizer, ["b"])
    feed(choice, text.encode("abcde", add_special_tokens=False), [5])
    assert (choice.tokens, choice.accepted, choice.rejected) == (2, 2, 2)


def test_a_character_that_the_limit_cuts_in_two_is_left_out(text):
    tokens = text.encode("a🙂", add_special_tokens=False)[:-1]
    assert [it.text for it in feed(Choice(0, text.tokenizer), tokens, [1])] == ["a", "", "", ""]


def test_a_stop_token_is_counted_and_never_shown(text):
    choice = Choice(0, text.tokenizer)
    (delta,) = feed(choice, text.encode("ab", add_special_tokens=False), [2], Finish.STOP)
    assert (delta.text, choice.tokens) == ("a", 2)


def test_a_stop_string_within_min_tokens_is_passed_over(text):
    choice = Choice(0, text.tokenizer, ["."], min_tokens=3)
    deltas = feed(choice, text.encode("a.bc.d", add_special_tokens=False), [2])
    assert "".join(delta.text for delta in deltas) == "a.bc"


@pytest.mark.parametrize(("prompt", "expected"), [([0], " two"), ([], "two")])
def test_a_completion_keeps_the_space_after_its_prompt_and_a_reply_does_not(prompt, expected):
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = decoders.Metaspace()
    assert feed(Choice(0, tokenizer, continues=prompt), [1], [1])[0].text == expected


def test_a_run_of_special_tokens_never_piles_up_in_the_decoder(text, monkeypatch):
    stepped = []

    class Recording:
        def __init__(self, **options):
            self.stream = DecodeStream(**options)

        def step(self, tokenizer, token):
            stepped.append(token)
            return self.stream.step(tokenizer, token)

    monkeypatch.setattr("specrelease_runtime.server.choice.DecodeStream", Recording)
    first, second = text.encode("é", add_special_tokens=False)
    deltas = feed(Choice(0, text.tokenizer), [first, *[EOS_TOKEN] * 50, second], [3])
    assert ("".join(delta.text for delta in deltas), stepped) == ("é", [first, second])


def test_bytes_that_form_no_character_are_not_held_for_ever(text):
    broken = text.encode("é", add_special_tokens=False)[1]
    for count in range(100, 135):
        tokens = [*[broken] * count, *text.encode("🙂a", add_special_tokens=False)]
        pieces = [delta.text for delta in feed(Choice(0, text.tokenizer), tokens, [1])]
        assert "".join(pieces) == text.tokenizer.decode(tokens)
        assert max(map(len, pieces)) < 40


@pytest.mark.parametrize(("stops", "end"), [((), ("ab", "length")), (("b",), ("a", "stop"))])
def test_whole_characters_in_a_last_token_that_ends_in_half_of_one_are_kept(stops, end):
    tokenizer = Tokenizer(models.BPE({"a": 0, "bÃ": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    (delta,) = feed(Choice(0, tokenizer, stops), [0, 1], [2])
    assert (delta.text, delta.finish) == end
