"""What reaches a stock engine through the agent, and what does not."""

import contextlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.relayed import Relayed
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.serving import keys
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.listening import FatalError
from tests.api.samples import BUNDLE

DEFINITIONS = Path(__file__).parents[2] / "api" / "engines"
CHAT = "/v1/chat/completions"
ENGINE_METRICS = """# TYPE vllm:lora_requests_info gauge
vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b"} 1.798e+09
vllm:num_requests_waiting{engine="0"} 3.0
"""


@contextlib.asynccontextmanager
async def pod_of(name="vllm", adapters=None, **settings):
    """Its engine takes any request, and keeps it."""
    seen = []

    async def keep(request):
        body = await request.text()
        seen.append(SimpleNamespace(path=request.raw_path, headers=request.headers, body=body))
        if request.path == "/metrics":
            return web.Response(text=ENGINE_METRICS)
        return web.Response(text='{"data": [{"id": "a"}]}' * (request.path == "/v1/models"))

    app = web.Application()
    app.router.add_route("*", "/{_:.*}", keep)
    bundle = Bundle.model_validate(BUNDLE | {"runtime": {"engine": name}, "adapters": adapters})
    config = Config(bundle, None, 0, **settings)
    async with TestServer(app) as behind, aiohttp.ClientSession() as session:
        engine = StockEngine(bundle, "m", behind.make_url(""))
        async with engine.session:
            agent = Agent(config, engine, speculative=False)
            async with TestServer(serving_app(config, agent)) as front:

                async def status(path=CHAT, method="POST", key=None, headers=(), data="{}"):
                    url = URL(f"{front.make_url('')}{path}", encoded=True)
                    sent = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
                    async with session.request(method, url, headers=sent, data=data) as reply:
                        return reply.status

                async def relayed(path=CHAT, **body):
                    assert await status(path, data=json.dumps(body)) == 200
                    return json.loads(seen[-1].body)

                async def metrics():
                    async with session.get(front.make_url("/metrics")) as reply:
                        return await reply.text()

                async def models():
                    async with session.get(front.make_url("/v1/models")) as reply:
                        return [it["id"] for it in json.loads(await reply.text())["data"]]

                yield SimpleNamespace(
                    status=status,
                    relayed=relayed,
                    metrics=metrics,
                    models=models,
                    seen=seen,
                    url=front.make_url,
                )


@pytest.mark.parametrize("name", ["vllm", "sglang"])
async def test_of_an_engine_s_own_routes_only_those_of_inference_are_relayed(name):
    routes = json.loads((DEFINITIONS / f"{name}.json").read_text())["routes"]
    paths = {re.sub(r"\{.*\}", "x", it) for it in routes if it.startswith("/")}
    async with pod_of(name) as pod:
        for path in paths:
            for method in (
                "POST",
                "PUT",
                "DELETE",
                *["GET"] * (path not in ("/health", "/metrics")),
            ):
                await pod.status(path, method)
    reached = {it.path for it in pod.seen}
    assert {CHAT, "/v1/completions", "/v1/responses", "/v1/models"} <= reached
    assert {it for it in reached if not it.startswith("/v1/")} <= {"/tokenize", "/detokenize"}
    assert not {it for it in reached if it.startswith("/v1/responses/")}


async def test_no_spelling_of_a_path_leads_to_another_route():
    climbs = ["..", "%2e%2e", ".%2E", "%252e%252e", "..;", "x%5c..", "x%3f", "x%00", "%2f", "."]
    paths = [f"/v1/models/{it}/{it}/slots" for it in climbs]
    paths += ["/v1/models/..%2f..%2fslots", "/v1/models//slots", "/v1/models/..", "/v1/modelsx"]
    async with pod_of() as pod:
        assert {await pod.status(it, "GET") for it in paths} == {404}
        assert {await pod.status(it) for it in (f"/{CHAT}", f"{CHAT}/../../../slots/0")} == {404}
        assert not pod.seen
        await pod.status("/v1/%6dodels/org%2Fa%20b?x=%26", "GET")
    assert [it.path for it in pod.seen] == ["/v1/models/org/a%20b?x=%26"]


async def test_another_route_is_relayed_only_as_it_is_named():
    async with pod_of(relay_routes=("GET /props", "/slots/*")) as pod:
        assert [await pod.status("/props", it) for it in ("GET", "POST")] == [200, 404]
        assert [await pod.status(it) for it in ("/slots/0", "/slots", "/tools")] == [200, 404, 404]


@pytest.mark.parametrize("route", ["props", "/a*", "/a/../b", "get /a", "/a /b"])
def test_a_route_that_is_misspelt_stops_the_agent_by_name(route):
    with pytest.raises(FatalError, match="SPECRELEASE_RELAY_ROUTES has"):
        Relayed([route])


@pytest.mark.parametrize(
    ("name", "variable", "good", "bad"),
    [("vllm", "VLLM_API_KEY", "a,b", "a"), ("llama.cpp", "LLAMA_API_KEY", "b", "a,b")],
)
async def test_the_engine_s_own_key_guards_every_relayed_route(
    monkeypatch, name, variable, good, bad
):
    monkeypatch.setenv(variable, "a,b")
    async with pod_of(name, relay_routes=("/*",)) as pod:
        for path in ("/v1/completions", "/tokenize", "/invocations", "/health", "/metrics"):
            assert [await pod.status(path, key=it) for it in (None, bad, good)] == [401, 401, 200]
        assert await pod.status("/v1/completions", headers={"X-Api-Key": good}) == 200


async def test_with_both_keys_a_client_needs_ours_and_the_engine_gets_its_own(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    async with pod_of(api_key="one\ntwo") as pod:
        assert [await pod.status(key=it) for it in ("theirs", "one", "two")] == [401, 200, 200]
    assert pod.seen[-1].headers.getall("Authorization") == ["Bearer theirs"]


async def test_keys_follow_a_mounted_secret_and_refusals_are_told_without_them(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(keys, "REREAD_SECONDS", 0)
    (tmp_path / "..data").mkdir()
    (tmp_path / "first").write_text("key-old\n")
    async with pod_of(api_key_file=tmp_path) as pod:

        async def statuses():
            return [await pod.status(key=it) for it in ("key-old", "key-new", None)]

        assert await statuses() == [200, 401, 401]
        (tmp_path / "second").write_text("other\r\nkey-new\r\n")
        assert await statuses() == [200, 200, 401]
        (tmp_path / "first").unlink()
        assert await statuses() == [401, 200, 401]
        (tmp_path / "second").unlink()
        assert await statuses() == [401, 401, 401]
        metrics = await pod.metrics()
    for label in ("missing", "wrong"):
        assert f'specrelease_unauthorized_requests_total{{key="{label}"}} 4.0' in metrics
    assert "401 for a wrong API key from 127.0.0.1" in caplog.text
    assert "holds no API key" in caplog.text and "key-" not in caplog.text + metrics


@pytest.mark.parametrize(("name", "problem"), [("", "holds no API key"), ("gone", "cannot read")])
async def test_a_pod_whose_key_file_has_no_key_does_not_start(tmp_path, name, problem):
    with pytest.raises(FatalError, match=problem):
        async with pod_of(api_key_file=tmp_path / name):
            pass


@pytest.mark.parametrize(("name", "kept"), [("vllm", {"priority": 3}), ("sglang", {})])
async def test_a_client_cannot_put_itself_ahead_by_body_or_header(name, kept):
    async with pod_of(name) as pod:
        for path in (CHAT, "/v1/responses", "/generate"):
            for priority in (-1, "-1", -1.0):
                assert await pod.relayed(path, priority=priority) == {}
        assert await pod.relayed(priority=3) == kept
        await pod.status(data='{"priority": -1, "priority": 0}', headers={"X-Vllm-Priority": "-1"})
        assert "-1" not in pod.seen[-1].body and "X-Vllm-Priority" not in pod.seen[-1].headers
    async with pod_of(name, allow_priority=True) as pod:
        await pod.status(data='{"priority": -1}', headers={"X-Vllm-Priority": "-1"})
        assert "-1" in pod.seen[-1].body and "X-Vllm-Priority" in pod.seen[-1].headers


async def test_either_field_salts_the_engine_s_cache_and_off_shares_nothing():
    async with pod_of() as pod:
        assert await pod.relayed() == {}
        salts = [(await pod.relayed(prompt_cache_key=it))["cache_salt"] for it in "aab"]
        assert salts[0] == salts[1] != salts[2]
        assert await pod.status(data='{"cache_salt": 1}') == 400
    async with pod_of(prefix_cache=False) as pod:
        assert await pod.relayed(cache_salt="a") != await pod.relayed(cache_salt="a")
    async with pod_of("llama.cpp") as pod:
        sent = await pod.relayed(messages=[], cache_salt="a", cache_prompt=True)
        assert sent["cache_prompt"] is False


async def test_sglang_answers_to_every_served_name_though_it_takes_one():
    async with pod_of("sglang", served_names=("a", "b:8b")) as pod:
        assert await pod.models() == ["a", "b:8b", BUNDLE["target"]["model"]]
        assert await pod.relayed("/v1/responses", model="b:8b") == {"model": "a"}
        assert await pod.relayed(model="an-adapter") == {"model": "an-adapter"}
        await pod.status("/v1/models/b:8b", "GET")
        assert pod.seen[-1].path == "/v1/models/a"


@pytest.mark.parametrize("is_on", [True, False])
async def test_each_reply_has_a_request_id_and_the_access_log_no_text(caplog, is_on):
    caplog.set_level("INFO", "specrelease_pod.serving.access")
    asked = ((CHAT, "trace-1"), (f"{CHAT}?private", "private words"), ("/private/completions", ""))
    async with pod_of(access_log=is_on) as pod, aiohttp.ClientSession() as session:
        echoed = []
        for path, given in asked:
            sent = {"headers": {"X-Request-Id": given}, "json": {"prompt": "private"}}
            async with session.post(pod.url(path), **sent) as reply:
                echoed.append(reply.headers["X-Request-Id"])
        await pod.metrics()
    assert echoed[0] == "trace-1" and len(set(echoed)) == 3
    lines = [it.fields for it in caplog.records if it.name.endswith("serving.access")]
    assert [it["requestId"] for it in lines] == echoed * is_on
    assert [(it["route"], it["status"]) for it in lines[:2]] == [(CHAT, 200)] * 2 * is_on
    assert "private" not in f"{lines} {echoed}"


@pytest.mark.parametrize(("name", "prefix"), [("vllm", "/v1"), ("sglang", "")])
@pytest.mark.parametrize("verb", ["load", "unload"])
async def test_adapters_are_loaded_where_that_is_allowed_and_never_over_a_sealed_name(
    name, prefix, verb
):
    path, lora = f"{prefix}/{verb}_lora_adapter", {"lora": [{"name": "sql", "model": "/sql"}]}
    bodies = [json.dumps({"lora_name": it}) for it in ("new", "sql", "chat", ["sql"])] + ["["]
    async with pod_of(name, lora) as pod:
        assert await pod.status(path, data=bodies[0]) == 404
    async with pod_of(name, lora | {"allowLoading": True}, served_names=("chat",)) as pod:
        assert [await pod.status(path, data=it) for it in bodies] == [200, 403, 403, 400, 400]
        assert len(pod.seen) == 1


async def test_a_picker_reads_the_engine_s_metrics_unchanged_and_with_no_key():
    async with pod_of(api_key="secret") as pod:
        assert (await pod.metrics()).endswith(ENGINE_METRICS)
