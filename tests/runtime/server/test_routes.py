"""`specrelease serve` on a tiny model, through the official client."""

import asyncio
import itertools
import json
import socket
from typing import Literal

import aiohttp
import jsonschema
import openai
import pydantic
import pytest

from hack.support.tiny import EOS_TOKEN
from tests.runtime.pods import ENDLESS, LETTERS, eventually
from tests.runtime.server.served import CHAT, KEY, client_of, is_idle, serving

# The client marks its own method for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SEEDED = {"model": "tiny", "seed": 7, "max_tokens": 40, "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def target_only(target_folder, tmp_path_factory):
    flags = ("--proposer", "ngram", "--depth", 0, "--api-key", KEY, "--api-key", "second")
    with serving(tmp_path_factory.mktemp("b"), "--target", target_folder, *flags) as server:
        yield server


@pytest.fixture
async def plain(target_only):
    await target_only.ready()
    async with client_of(target_only) as client:
        yield client


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.3, "top_p": 0.8, "n": 3},
        {"extra_body": {"top_k": 3, "min_p": 0.1, "priority": -1}},
        {
            "presence_penalty": 1,
            "frequency_penalty": 0.2,
            "extra_body": {"repetition_penalty": 1.1},
        },
        {"stop": ["cab", "dd"], "extra_body": {"min_tokens": 6}},
        {"logit_bias": LETTERS | {str(EOS_TOKEN): 29}, "n": 4},
    ],
    ids=json.dumps,
)
async def test_a_seeded_chat_is_the_same_with_speculation_without_and_streamed(
    client, plain, options
):
    options = SEEDED | {"messages": CHAT, "logprobs": True, "top_logprobs": 3} | options
    expected = await plain.chat.completions.create(**options)
    reply = await client.chat.completions.create(**options)
    assert reply.choices == expected.choices
    assert reply.usage.total_tokens == expected.usage.total_tokens
    assert expected.usage.speculation == {"accepted": 0, "rejected": 0}
    assert reply.usage.speculation["accepted"] > 0

    usage = {"stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(**options, **usage) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert {chunk.system_fingerprint for chunk in chunks} == {reply.system_fingerprint}
    assert streamed.usage.total_tokens == reply.usage.total_tokens
    for ours, whole in zip(streamed.choices, reply.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert ours.finish_reason == whole.finish_reason
    logprobs = [
        it
        for chunk in chunks[:-1]
        if chunk.choices[0].index == 0
        for it in chunk.choices[0].logprobs.content
    ]
    assert logprobs == reply.choices[0].logprobs.content


class Order(pydantic.BaseModel):
    dish: Literal["soup", "salad"]
    spicy: bool
    note: str = pydantic.Field(max_length=5)


TOOLS = [openai.pydantic_function_tool(Order), {"type": "function", "function": {"name": "wait"}}]
SAMPLED = [{"temperature": 0}, {"seed": 5, "n": 2}]
GUIDED = {"model": "tiny", "messages": CHAT, "max_tokens": 300}


@pytest.mark.parametrize("sampling", SAMPLED, ids=json.dumps)
async def test_a_reply_keeps_to_its_schema_with_speculation_without_and_streamed(
    client, plain, sampling
):
    options = GUIDED | sampling | {"response_format": Order}
    expected = await plain.chat.completions.parse(**options)
    reply = await client.chat.completions.parse(**options)
    async with client.chat.completions.stream(**options) as stream:
        streamed = await stream.get_final_completion()
    orders = [[it.message.parsed for it in one.choices] for one in (expected, reply, streamed)]
    assert orders[0] == orders[1] == orders[2] and all(orders[0])
    assert reply.usage.speculation["accepted"] > 0


def calls_in(reply):
    return [
        (choice.finish_reason, [(it.function.name, it.function.arguments) for it in calls or ()])
        for choice in reply.choices
        for calls in [choice.message.tool_calls]
    ]


@pytest.mark.parametrize("sampling", SAMPLED, ids=json.dumps)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Order"}}]
)
async def test_a_tool_is_called_alike_with_speculation_without_and_streamed(
    client, plain, sampling, choice
):
    options = GUIDED | sampling | {"tools": TOOLS, "tool_choice": choice}
    options["logit_bias"] = {str(EOS_TOKEN): 100}
    reply = await client.chat.completions.create(**options)
    async with client.chat.completions.stream(**options) as stream:
        streamed = await stream.get_final_completion()
    assert calls_in(reply) == calls_in(streamed)
    assert calls_in(reply) == calls_in(await plain.chat.completions.create(**options))
    for finish, ((name, arguments),) in calls_in(reply):
        assert finish == "tool_calls" and (name == "Order" or choice == "required")
        schema = Order.model_json_schema() if name == "Order" else {"const": {}}
        jsonschema.validate(json.loads(arguments), schema)

    asked = streamed.choices[0].message
    assert asked.content in (None, "")
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "done"}
    history = [*CHAT, asked.model_dump(), result]
    later = await client.chat.completions.create(messages=history, tools=TOOLS, **SEEDED)
    assert later.usage.prompt_tokens > reply.usage.prompt_tokens + reply.usage.completion_tokens / 2


async def test_with_tool_choice_auto_a_reply_may_be_text_and_with_none_no_tool_is_named(client):
    options = SEEDED | {"messages": CHAT}
    auto = await client.chat.completions.create(tools=TOOLS, **options)
    assert (len(auto.choices[0].message.content), calls_in(auto)) == (40, [("length", [])])
    none = await client.chat.completions.create(tools=TOOLS, tool_choice="none", **options)
    assert none.choices == (await client.chat.completions.create(**options)).choices


async def test_choices_and_unseeded_requests_differ_from_each_other(client):
    options = SEEDED | {"prompt": "x", "seed": None, "n": 2}
    replies = [await client.completions.create(**options) for _ in range(2)]
    assert len({choice.text for reply in replies for choice in reply.choices}) == 4


async def test_a_prompt_may_be_text_token_ids_or_a_list_of_either(client):
    async def texts(prompt):
        reply = await client.completions.create(prompt=prompt, **SEEDED)
        return [choice.text for choice in reply.choices]

    a, b = map(int, list(LETTERS)[:2])
    assert await texts("ab") == await texts([a, b])
    assert (
        await texts(["ab", "b"])
        == await texts([[a, b], [b]])
        == [*await texts("ab"), *await texts("b")]
    )


async def test_content_may_be_parts_and_a_reply_may_be_sent_back_as_history(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = await client.chat.completions.create(messages=parts, **SEEDED)
    assert reply.choices == (await client.chat.completions.create(messages=CHAT, **SEEDED)).choices
    history = [*CHAT, reply.choices[0].message.model_dump(), *CHAT]
    later = await client.chat.completions.create(
        messages=history, max_completion_tokens=3, **SEEDED
    )
    assert later.usage.completion_tokens == 3


async def test_options_that_change_nothing_change_nothing(client):
    defaults = {
        "stop_token_ids": [],
        "bad_words": [],
        "stop": "",
        "max_tokens": 40.0,
        "n": 1.0,
        **dict.fromkeys(("use_beam_search", "echo", "logprobs", "return_token_ids"), False),
        **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), True),
        "length_penalty": 1.0,
        "request_id": "mine",
        "prompt_logprobs": None,
    }
    turn = {"role": "assistant", "content": None, "reasoning_content": "hm", "refusal": None}
    plainly = [*CHAT, {"role": "assistant", "content": ""}, *CHAT]
    expected = await client.chat.completions.create(messages=plainly, **SEEDED)
    spelt = {"messages": [*CHAT, turn, *CHAT], "extra_body": defaults}
    assert (await client.chat.completions.create(**spelt, **SEEDED)).choices == expected.choices
    expected = await client.completions.create(prompt="x", **SEEDED)
    spelt = {"prompt": "x", "extra_body": defaults | {"stop": [""]}}
    assert (await client.completions.create(**spelt, **SEEDED)).choices == expected.choices


@pytest.mark.parametrize("continuous", [False, True])
async def test_usage_may_come_with_every_chunk(client, continuous):
    wanted = {"include_usage": True, "continuous_usage_stats": continuous}
    stream = await client.completions.create(
        prompt="x", stream=True, stream_options=wanted, **SEEDED
    )
    *chunks, last = [chunk async for chunk in stream]
    lengths = itertools.accumulate(len(chunk.choices[0].text) for chunk in chunks)
    counts = [chunk.usage and chunk.usage.completion_tokens for chunk in chunks]
    assert counts == [length if continuous else None for length in lengths]
    assert last.usage.completion_tokens == 40


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "<|im_start|>"}, ("", 1, "stop")),
        ({"stop_token_ids": [1], "ignore_eos": True}, ("", 1, "stop")),
        ({"skip_special_tokens": False}, ("<|im_start|>" * 3, 3, "length")),
        ({}, ("", 3, "length")),
    ],
)
async def test_a_special_token_can_end_a_reply_or_be_shown(server, options, expected):
    reply = await server.complete(prompt="x", max_tokens=3, logit_bias={"1": 100}, **options)
    (choice,) = reply["choices"]
    assert (
        choice["text"],
        reply["usage"]["completion_tokens"],
        choice["finish_reason"],
    ) == expected


async def test_completion_logprobs_line_up_with_the_text(client):
    reply = await client.completions.create(prompt="x", logprobs=2, **SEEDED)
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    assert ("".join(logprobs.tokens), logprobs.text_offset) == (text, list(range(40)))
    for token, logprob, top in zip(
        logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        assert top[token] == logprob < 0
        assert len(top) in (2, 3)


@pytest.mark.parametrize(
    ("extra", "tokens", "finish"),
    [({}, 1, "stop"), ({"min_tokens": 5}, 6, "stop"), ({"ignore_eos": True}, 16, "length")],
)
async def test_the_end_token_yields_to_min_tokens_and_ignore_eos(client, extra, tokens, finish):
    bias = {str(EOS_TOKEN): 100}
    reply = await client.completions.create(
        model="tiny", prompt="x", logit_bias=bias, extra_body=extra
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, finish)


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-5, "top_p": 0, "min_p": 1e-300, "top_k": 2**31 - 1},
        {"temperature": 2, "seed": -(2**63), "repetition_penalty": 0.01, "frequency_penalty": -2},
        {"logit_bias": dict.fromkeys(map(str, range(259)), -100), "min_tokens": 16, "logprobs": 20},
    ],
    ids=range(4),
)
async def test_no_extreme_of_sampling_fails_a_request_or_disables_speculation(server, extreme):
    reply = await server.complete(prompt="x", ignore_eos=True, **extreme)
    assert reply["usage"]["completion_tokens"] == 16


async def test_models_are_listed_under_every_name(client, target_folder):
    assert [model.id async for model in client.models.list()] == ["tiny", str(target_folder)]
    assert (await client.models.retrieve("tiny")).id == "tiny"


async def test_serve_takes_each_api_key_of_its_flags(target_only, plain):
    async with client_of(target_only, "another key") as stranger:
        with pytest.raises(openai.AuthenticationError):
            await stranger.models.list()
    async with client_of(target_only, "second") as other:
        assert (await other.models.retrieve("tiny")).id == "tiny"


async def test_a_full_queue_is_refused_and_clients_that_leave_free_their_pages(server, client):
    tokens = await server.metric("output_tokens_total")
    streaming = server.stream(**ENDLESS, n=3)
    await anext(streaming)
    waiting = asyncio.create_task(server.complete(**ENDLESS, n=3))

    async def is_full():
        return await server.metric("sequences") == 6

    await eventually(is_full)
    with pytest.raises(openai.RateLimitError) as raised:
        await client.completions.create(prompt="x", **SEEDED)
    assert raised.value.response.headers["Retry-After"] == "1"
    before = await server.metric("requests_total", outcome="cancelled")
    waiting.cancel()
    await streaming.aclose()
    await eventually(lambda: is_idle(server))
    assert await server.metric("requests_total", outcome="cancelled") == before + 2
    assert await server.metric("output_tokens_total") - tokens < ENDLESS["max_tokens"]


async def test_a_client_that_reads_nothing_stalls_nobody(server, client):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "n": 3}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    before = await server.metric("output_tokens_total")

    async def has_outrun_every_buffer():
        return await server.metric("output_tokens_total") - before > 8000

    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", client.base_url.port))
        stalled.sendall(head + body)
        await eventually(has_outrun_every_buffer)
        assert (await client.completions.create(prompt="x", **SEEDED)).usage.completion_tokens == 40


async def test_finished_requests_are_audited_and_the_audit_tells_none_of_their_text(server, client):
    before = await server.metric("audits_total")
    await client.completions.create(prompt="a private matter", **SEEDED)

    async def is_audited():
        return await server.metric("audits_total") > before

    await eventually(is_audited)
    assert await server.metric("audits_total", result="mismatch") == 0
    async with aiohttp.request("GET", f"{server.url}/metrics") as response:
        assert "private" not in await response.text() + server.log.read_text()
