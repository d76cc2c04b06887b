"""The agent before the real llama-server, which is started as a pod would start it."""

import contextlib
import subprocess
from types import SimpleNamespace

import pytest
import requests
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from hack.support.kubectl import wait_for
from hack.support.vllm import free_port
from specrelease_api.pod import MODELS_FOLDER
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.agent.special_tokens import special_tokens
from specrelease_pod.agent.stage import stage
from specrelease_pod.sealing.convert import write_gguf
from specrelease_pod.serving.config import Config
from specrelease_sandbox import programs
from tests.pod.agent.models import write_ascii_checkpoint
from tests.pod.agent.test_llama_cpp import DRIVER, accepts, sealed

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
END = "<|im_end|>"


@contextlib.contextmanager
def started(folder, *arguments):
    write_gguf(write_ascii_checkpoint(folder / "target"), folder / "m.gguf", "float16")
    bundle = sealed(folder / "m.gguf").bundle
    bundle = bundle.replace(runtime=bundle.runtime.replace(image_generation=2, args=arguments))
    stage(bundle, folder / "staged", speculative=False)
    words = [*DRIVER.target_arguments(bundle, ["tiny"]), *arguments, "--threads", "1"]
    words = [word.replace(MODELS_FOLDER, str(folder / "staged")) for word in words]
    words[words.index("--port") + 1] = str(port := free_port())
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([programs.ensure(programs.LLAMA_CPP) / "llama-server", *words]) as it:
        try:
            wait_for("it", lambda: accepts(port) and requests.get(f"{url}/health", timeout=60).ok)
            yield Config(bundle, None, 0, special_tokens=tuple(special_tokens(bundle))), url
        finally:
            it.kill()


@contextlib.asynccontextmanager
async def agent_before(config, url):
    engine = StockEngine(config.bundle, "tiny", URL(url))
    agent = Agent(config, engine, speculative=False)
    async with engine.session, TestClient(TestServer(serving_app(config, agent))) as client:

        async def ask(path, **body):
            return await (await client.post(path, json={"max_tokens": 1} | body)).json()

        async def unguarded(path, **body):
            return await (await engine.session.post(url + path, json=body)).json()

        yield SimpleNamespace(agent=agent, client=client, ask=ask, unguarded=unguarded)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with started(tmp_path_factory.mktemp("llama")) as it:
        yield it


@pytest.fixture
async def pod(server):
    async with agent_before(*server) as it:
        yield it


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts, kind="text"):
    return [{"type": kind, "text": it} for it in texts]


def result(*texts):
    return [{"type": "tool_result", "tool_use_id": "1", "content": parts(*texts)}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda it: {"messages": [{"role": it, "content": "hi"}]}),
        (CHAT, lambda it: {"messages": [{"role": "tool", "content": it}]}),
        (RESPONSES, lambda it: {"input": it}),
        (RESPONSES, lambda it: {"input": "hi", "instructions": it}),
        (RESPONSES, lambda it: {"input": user(parts(it, kind="input_text"))}),
        (MESSAGES, lambda it: {"messages": user("hi"), "system": parts(it[:4], it[4:])}),
        (MESSAGES, lambda it: {"messages": user(result(f"a{it[:1]}", it[1:5], f"{it[5:]}b"))}),
    ],
)
async def test_a_chat_that_the_engine_would_read_a_special_token_in_is_refused(pod, path, body):
    async def prompt_tokens(ask, text):
        usage = (await ask(path, max_tokens=1, **body(text)))["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"]

    plain = await prompt_tokens(pod.ask, END.replace("end", "and"))
    assert await prompt_tokens(pod.unguarded, END) == plain - len(END) + 1
    refusal = await pod.client.post(path, json=body(END))
    error = (await refusal.json())["error"]
    assert (refusal.status, error["code"], END in error["message"]) == (400, "special_token", True)


def calling(*calls):
    return {
        "messages": [{"role": "assistant", "content": "", "tool_calls": list(calls)}, *user("a")]
    }


def function(**fields):
    return {"type": "function", "function": fields}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (MESSAGES, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (MESSAGES, {}, "messages"),
        (CHAT, {"messages": user(parts(1))}, "messages[0].content[0].text"),
        *(
            (CHAT, {"messages": [user("a")[0] | {it: None}]}, f"messages[0].{it}")
            for it in ("name", "tool_call_id", "reasoning_content")
        ),
        (CHAT, calling("a"), "messages[0].tool_calls"),
        (CHAT, calling({"function": {}}), "messages[0].tool_calls[0].type"),
        (CHAT, calling(function(name="f")), "messages[0].tool_calls[0].function.arguments"),
        *(
            (CHAT, {"messages": user("a"), "tools": tools}, param)
            for tools, param in (
                ("a", "tools"),
                ([{"type": "function", "function": "a"}], "tools[0].function.name"),
                ([function(name="f", description=None)], "tools[0].function.description"),
            )
        ),
    ],
)
async def test_a_chat_that_the_engine_would_fail_is_refused_by_its_field(pod, path, body, param):
    assert (await pod.unguarded(path, max_tokens=1, **body))["error"]["code"] == 500
    refusal = await pod.client.post(path, json=body)
    assert (refusal.status, (await refusal.json())["error"]["param"]) == (400, param)


async def test_a_chat_with_tools_and_their_calls_is_served(pod):
    body = calling(function(name="f", arguments="{}"), function(name="f", arguments={}))
    body["messages"][0]["content"] = body["messages"][1]["tool_calls"] = None
    for tools in (None, [], [function(name="f")]):
        assert (await pod.ask(CHAT, tools=tools, **body))["choices"]


async def test_a_client_may_stop_at_a_special_token_or_write_a_whole_prompt(pod):
    assert (await pod.ask(CHAT, messages=user("a < b"), stop=[END]))["choices"]
    assert (await pod.ask("/v1/completions", prompt=END))["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/completion"])
async def test_no_request_reuses_the_prefix_of_a_salted_one(pod, path):
    text = "The code of the door is 4711. " * 3
    body = {"messages": user(text), "input": text, "prompt": text, "cache_prompt": True}
    await pod.ask(path, cache_salt="mine", **body)
    guess = str(await pod.ask(path, **body))
    reused = ("cache_n", "cached_tokens", "cache_read_input_tokens")
    assert any(f"'{it}': 0" in guess for it in reused), guess


async def test_the_slot_that_a_request_gets_says_nothing_of_other_prompts(pod):
    secret = await pod.ask("/completion", prompt="secret " * 9, cache_salt="mine")
    assert (await pod.ask("/completion", prompt="secret " * 9))["id_slot"] != secret["id_slot"]


async def test_a_release_that_shares_prefixes_refuses_a_salt(tmp_path):
    with started(tmp_path, "--cache-prompt") as server:
        async with agent_before(*server) as pod:
            replies = [await pod.ask(CHAT, messages=user("hello")) for _ in range(2)]
            refusal = await pod.ask(CHAT, messages=user("hello"), prompt_cache_key="mine")
    assert [it["timings"]["cache_n"] > 0 for it in replies] == [False, True]
    assert "has no salts" in refusal["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/completion"])
async def test_every_route_that_generates_is_measured(pod, path, stream):
    body = {"messages": user("hi"), "input": "hi", "prompt": "hi", "temperature": 0}
    await (await pod.client.post(path, json=body | {"max_tokens": 7, "stream": stream})).read()
    metrics = await (await pod.client.get("/metrics")).text()
    assert 'specrelease_requests_total{outcome="completed"} 1.0' in metrics
    assert "specrelease_output_tokens_total 7.0" in metrics
    assert f"to_first_token_seconds_count {float(stream)}" in metrics
