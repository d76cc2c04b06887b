"""Each dialect's grammar and reader, on replies as its models write them."""

import json

import pytest

from hack.support.tiny import SPECIAL_TOKENS, write_checkpoint, write_tokenizer
from specrelease_runtime.engine.request import Finish
from specrelease_runtime.grammar import LarkGrammar
from specrelease_runtime.server.calls import CallReader
from specrelease_runtime.server.choice import Delta
from specrelease_runtime.server.dialects import HERMES, LLAMA, MISTRAL, PLAIN, dialect_of
from specrelease_runtime.server.messages import Function
from specrelease_runtime.server.schemas import json_rule, source_of
from specrelease_runtime.server.text import Text

SAY = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTIONS = [Function(name="say", parameters=SAY), Function(name="wait")]
TRICKY = json.dumps({"text": 'a } " \\ {"name": "wait", "arguments": é'}, ensure_ascii=False)
CALLS = [("say", TRICKY), ("wait", "{}")]
ONE, TWO = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
TAGGED = f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>"
BARE = ONE.replace('"arguments"', '"parameters"', 1)
REPLIES = [
    (HERMES, TAGGED, "", CALLS),
    (HERMES, f"<think>a < b</think> <tool So:{TAGGED}", "<think>a < b</think> <tool So:", CALLS),
    (HERMES, "No call <tool_cal", "No call <tool_cal", []),
    (LLAMA, BARE, "", CALLS[:1]),
    (LLAMA, f"Like {BARE}", f"Like {BARE}", []),
    (LLAMA, '{"name": "Ada"}', '{"name": "Ada"}', []),
    (MISTRAL, f'[TOOL_CALLS] [{ONE[:-1]}, "id": "abcDEF123"}}, {TWO}]', "", CALLS),
    (MISTRAL, f"[TOOL_CALLS][{TWO}]", "", CALLS[1:]),
]


@pytest.fixture(scope="module", params=["spelt", "tokens"])
def text(request, tmp_path_factory):
    """Whether markers are spelt out, or have tokens of their own."""
    markers = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>")
    folder = write_checkpoint(tmp_path_factory.mktemp("text"))
    write_tokenizer(folder, SPECIAL_TOKENS + (markers if request.param == "tokens" else ()))
    return Text(folder)


def admits(text, dialect, reply, *, required=False, parallel=True, content=None):
    rules = dialect.rules(
        FUNCTIONS, text.added_tokens, required=required, parallel=parallel, content=content
    )
    guide = LarkGrammar(text.for_grammars, source_of("", rules)).start(0)
    tokens = [*text.encode(reply, add_special_tokens=False), *text.stop_tokens]
    return all(guide.allowed(tokens[:at], ())[token] for at, token in enumerate(tokens))


@pytest.mark.parametrize(("dialect", "reply", "content", "calls"), REPLIES)
def test_a_grammar_admits_its_dialect_and_required_admits_only_calls(
    text, dialect, reply, content, calls
):
    assert admits(text, dialect, reply)
    assert admits(text, dialect, reply, required=True) == (not content)
    assert admits(text, dialect, reply, parallel=False) == (len(calls) < 2)
    if calls:
        assert not admits(text, dialect, reply[:-1])
        assert not admits(text, dialect, reply + " and")
        assert not admits(
            text, dialect, reply.replace('{"text": "', '{"text": 1').replace("{}", "[]")
        )


def test_with_a_response_format_a_reply_is_a_call_or_that_json(text):
    content = json_rule("", {"type": "array"}, strict=True)
    replies = (TAGGED, "[1, 2]", "words")
    assert [admits(text, HERMES, it, content=content) for it in replies] == [True, True, False]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize(("dialect", "reply", "content", "calls"), REPLIES)
def test_calls_are_read_alike_however_the_text_is_cut(dialect, reply, content, calls, size):
    reader = CallReader(dialect, ["say", "wait"], after_text=True)
    deltas = [reader.read(Delta(0, reply[at : at + size])) for at in range(0, len(reply), size)]
    deltas.append(reader.read(Delta(0, "", finish=Finish.STOP)))
    parts = [part for delta in deltas for part in delta.calls]
    read = [
        (first.name, "".join(it.arguments for it in parts if it.index == first.index))
        for first in parts
        if first.id
    ]
    assert ("".join(delta.text for delta in deltas), read) == (content, calls)
    assert deltas[-1].finish == ("tool_calls" if calls else "stop")


def test_a_call_that_a_stop_string_cuts_short_is_not_reported_as_whole():
    reader = CallReader(HERMES, ["say"], after_text=True)
    assert reader.read(Delta(0, TAGGED[:55], finish=Finish.STOP)).finish is Finish.STOP


@pytest.mark.parametrize(
    ("source", "dialect"),
    [
        ("{{ message.content }}", PLAIN),
        ("{{ tools }}{{ m.tool_calls }}<tool_call>", HERMES),
        ("{{ tools }}{{ m.tool_calls }}<tool_call><function=", PLAIN),
        ("{{ tools }}{{ m.tool_calls }}[TOOL_CALLS]", MISTRAL),
        ("{{ tools }}{{ m.tool_calls }}[TOOL_CALLS][ARGS]", PLAIN),
        ('{{ tools }}{{ m.tool_calls }}ipython "parameters": ', LLAMA),
    ],
)
def test_the_template_tells_the_dialect(source, dialect):
    assert dialect_of(source) is dialect


def test_a_template_that_knows_no_tools_gets_them_as_plain_turns():
    call = {"id": "call_1", "function": {"name": "wait", "arguments": {}}}
    result = {"role": "tool", "content": "done", "tool_call_id": "call_1"}
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *[result] * 2,
    ]
    (system, *turns), tools = PLAIN.adapt(history, [{"name": "wait"}])
    assert system["content"].startswith("Be brief.") and '{"name": "wait"}' in system["content"]
    assert tools is None and turns == [
        {"role": "assistant", "content": f"<tool_call>\n{TWO}\n</tool_call>"},
        {"role": "user", "content": "\n".join(["<tool_response>\ndone\n</tool_response>"] * 2)},
    ]
    (_, asked, answered, _), _ = MISTRAL.adapt(history, [])
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert len(answered["tool_call_id"]) == 9
