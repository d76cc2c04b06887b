"""The agent, before a server that answers as vLLM's and SGLang's definitions say."""

import asyncio
import json
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Grant, Mode, Replayed, Seen
from specrelease_api.ladder import Rung
from specrelease_pod.agent import probe, restart, routes
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.replies import Reply
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.governor import turns
from specrelease_pod.serving.config import Config
from tests.api.samples import BUNDLE

TEXT = b'data: {"choices":[{"text":"\\"error\\": x"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"completion_tokens":9}}\n\n'
DONE = b"data: [DONE]\n\n"
METRICS = """vllm:spec_decode_num_draft_tokens_total{engine="0"} 30.0
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 20.0
vllm:kv_cache_usage_perc NaN
"""


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def rest_of_stream(body, choice):
    if "error" in body:
        return b"data: %b\n\n" % json.dumps({"error": body["error"]}).encode() + DONE
    if "finish" in body:
        return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()
    if body.get("unfinished"):
        return TEXT
    return TEXT + USAGE * body.get("stream_options", {}).get("include_usage", 0) + DONE


@pytest.fixture
async def pod(monkeypatch):
    monkeypatch.setattr(turns, "LAG_SECONDS", 0)
    go_on, left = asyncio.Event(), asyncio.Event()
    engine_side = SimpleNamespace(statuses=[], metrics=METRICS, is_slow=False)

    async def complete(request):
        body = await request.json()
        choice = {"text": "x", "finish_reason": body.get("finish")}
        if not body.get("stream"):
            answer = {"choices": [choice], "usage": {"completion_tokens": 4}}
            status = engine_side.statuses.pop() if engine_side.statuses else body.get("status", 200)
            return web.json_response(answer, status=status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(TEXT)
        try:
            await (go_on.wait() if body.get("wait") else asyncio.sleep(0.001))
        except asyncio.CancelledError:
            left.set()
            raise
        if body.get("crash"):
            request.transport.abort()
            return response
        rest = rest_of_stream(body, choice)
        for start in range(0, len(rest), 7):
            await response.write(rest[start : start + 7])
            await asyncio.sleep(0)
        if body.get("linger"):
            await go_on.wait()
        return response

    async def other(request):
        if engine_side.is_slow:
            await go_on.wait()
        return web.Response(
            text=engine_side.metrics if request.path == "/metrics" else request.raw_path
        )

    app = web.Application()
    app.router.add_post("/v1/{_:.*}completions", complete)
    app.router.add_get("/{_:.*}", other)
    bundle = Bundle.model_validate(BUNDLE | {"runtime": {"engine": "vllm"}})
    config = Config(bundle, None, 0, api_key="k", max_body_bytes=1000, proxy_lag_seconds=0)
    async with TestServer(app, handler_cancellation=True) as server:
        engine = StockEngine(bundle, "m", server.make_url(""))
        agent = Agent(config, engine, speculative=True)
        following = asyncio.create_task(agent.run())

        def direct(rung=Rung.ENABLED, certify=None, **grant):
            seen = Seen(boot_id=agent.state.boot_id, disable_count=0)
            orders = {"rung": rung, "seen": seen, "certify": certify, "grant": Grant(**grant)}
            agent.obey(Directive(release_id=agent.state.release_id, **orders))

        front = TestServer(serving_app(config, agent), handler_cancellation=True)
        async with (
            engine.session,
            TestClient(front, headers={"Authorization": "Bearer k"}) as client,
        ):
            yield SimpleNamespace(
                agent=agent,
                engine_side=engine_side,
                client=client,
                direct=direct,
                server=server,
                go_on=go_on,
                left=left,
                report=lambda: agent.state.report,
                ask=lambda **body: client.post("/v1/completions", json=body),
            )
            direct(Rung.UNLOADED)
        following.cancel()


@pytest.mark.parametrize("streams", [False, True])
async def test_a_fault_of_the_agent_s_is_logged_and_counted_and_no_reply_seems_whole(
    pod, monkeypatch, caplog, streams
):
    def fail(*_):
        raise KeyError("a private prompt")

    monkeypatch.setattr(Reply, "pass_on" if streams else "read", fail)
    answer = await pod.ask(stream=streams)
    if streams:
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
    else:
        assert (answer.status, (await answer.json())["error"]["code"]) == (500, "internal_error")
    await until(lambda: pod.report().meter.errors == 1)
    logged = "\n".join(caplog.messages)
    assert "a request failed with KeyError" in logged and "private" not in logged


async def test_a_stream_is_counted_and_the_client_gets_only_what_it_asked_for(pod):
    assert await (await pod.ask(stream=True)).read() == 2 * TEXT + DONE
    asked = await pod.ask(stream=True, stream_options={"include_usage": True})
    assert await asked.read() == 2 * TEXT + USAGE + DONE
    assert (await (await pod.ask()).json())["usage"] == {"completion_tokens": 4}
    await until(lambda: pod.report().meter.speculated_tokens == 22)
    assert (pod.report().meter.requests, pod.report().meter.errors) == (3, 0)
    metrics = await (await pod.client.get("/metrics")).text()
    assert 'specrelease_draft_tokens_total{result="rejected"} 10.0' in metrics
    assert "specrelease_output_tokens_total 22.0" in metrics and metrics.endswith(METRICS)


async def test_only_the_engines_faults_are_errors_and_a_cut_stream_looks_cut(pod):
    assert [(await pod.ask(status=it)).status for it in (400, 429, 500)] == [400, 429, 500]
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await pod.ask(stream=True, crash=True)).read()
    leaving = await pod.ask(stream=True, wait=True)
    leaving.close()
    await asyncio.wait_for(pod.left.wait(), 30)
    await pod.server.close()
    assert (await pod.ask()).status == (await pod.client.get("/health")).status == 503
    await until(lambda: pod.report().meter.requests == 6)
    meter = pod.report().meter
    assert (meter.errors, meter.refused, meter.abandoned) == (3, 2, 1)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ({"code": 400}, "refused"),
        ({"code": 429}, "shed"),
        ({"code": 500}, "failed"),
        ({"code": 200}, "failed"),
        ({"code": "oom"}, "failed"),
        ("oom", "failed"),
    ],
)
async def test_an_error_within_a_stream_counts_as_its_code_would_have(pod, error, outcome):
    await (await pod.ask(stream=True, error=error)).read()
    metrics = await (await pod.client.get("/metrics")).text()
    assert f'specrelease_requests_total{{outcome="{outcome}"}} 1.0' in metrics
    assert f"to_first_token_seconds_count {float(outcome == 'failed')}" in metrics
    own, _ = await pod.agent.engine.ask("/v1/completions", {"stream": True, "error": error})
    assert own.ending.label == outcome


@pytest.mark.parametrize(
    "body",
    [{"finish": "abort"}, {"finish": "abort", "stream": True}, {"unfinished": 1, "stream": True}],
)
async def test_a_reply_that_the_engine_gave_up_on_has_failed_though_its_status_is_200(pod, body):
    await (await pod.ask(**body)).read()
    await until(lambda: pod.report().meter.requests)
    assert pod.report().meter.errors == 1


@pytest.mark.parametrize(
    ("more", "abandoned"), [({}, 0), ({"n": 2}, 1), ({"prompt": ["a", "b"]}, 1)]
)
async def test_a_client_that_hangs_up_has_been_served_only_if_every_choice_had_ended(
    pod, more, abandoned
):
    stream = await pod.ask(stream=True, finish="stop", linger=True, **more)
    await stream.content.readuntil(b'"stop"')
    stream.close()
    await until(lambda: pod.report().meter.requests)
    assert (pod.report().meter.abandoned, pod.report().meter.errors) == (abandoned, 0)


async def test_a_client_that_hangs_up_on_the_last_event_has_been_served(pod):
    stream = await pod.ask(stream=True, linger=True)
    await stream.content.readuntil(DONE)
    stream.close()
    await until(lambda: pod.report().meter.requests)
    metrics = await (await pod.client.get("/metrics")).text()
    assert 'specrelease_requests_total{outcome="completed"} 1.0' in metrics


async def test_an_engine_that_is_slow_to_answer_is_healthy_only_while_it_has_work(pod, monkeypatch):
    await until(lambda: pod.report().agent)
    monkeypatch.setattr(routes, "_HEALTH_SECONDS", 0.01)
    pod.engine_side.is_slow = True
    assert (await pod.client.get("/health")).status == 503
    stream = await pod.ask(stream=True, wait=True)
    assert (await pod.client.get("/health")).status == 200
    stream.close()


async def test_other_routes_pass_through_behind_the_key_and_the_size_limit(pod):
    assert await (await pod.client.get("/v1/models?a=%26b")).text() == "/v1/models?a=%26b"
    assert (await pod.client.get("/v1/models", headers={"Authorization": "no"})).status == 401
    assert (await pod.ask(prompt="x" * 1000)).status == 413
    assert (await pod.client.post("/v1/completions", data=json.dumps([])[:1])).status >= 400


async def test_a_pod_is_draining_until_its_last_stream_has_ended(pod):
    await until(lambda: pod.report().agent)
    assert pod.report().agent.withheld
    pod.direct(mode=Mode.ON)
    await until(lambda: pod.agent.takes_requests)
    stream = await pod.ask(stream=True, wait=True)
    pod.direct(Rung.UNLOADED)
    await until(lambda: pod.report().rung is Rung.DRAINING)
    drained = asyncio.create_task(pod.agent.drained())
    late = await pod.ask()
    assert (late.status, late.headers["Connection"], drained.done()) == (200, "close", False)
    pod.go_on.set()
    assert (await stream.read()).endswith(DONE)
    await drained
    await until(lambda: pod.report().rung is Rung.PROPOSER_QUIESCED)


async def test_a_canary_leaves_the_traffic_when_the_operator_falls_silent(pod):
    pod.direct(mode=Mode.BLOCKS, allowance=10**9, pod_tokens_per_second=1, expires_in=3600)
    await until(lambda: pod.agent.takes_requests)
    pod.direct(mode=Mode.BLOCKS, allowance=10**9, pod_tokens_per_second=1, expires_in=0.01)
    await until(lambda: not pod.agent.takes_requests)


@pytest.mark.parametrize(("failures", "unanswered"), [(2, 0), (3, 1)])
async def test_a_request_that_fails_in_a_probe_is_tried_again(
    pod, monkeypatch, failures, unanswered
):
    monkeypatch.setattr(probe, "_PAUSES", (0, 0, 0))
    pod.engine_side.statuses = [*failures * [500], 200]
    pod.direct(certify="1")
    await until(lambda: pod.report().agent and pod.report().agent.probe)
    assert pod.report().agent.probe.answers.count(None) == unanswered


async def test_a_probe_that_raises_is_an_obstacle_until_it_runs_again(pod, monkeypatch, caplog):
    monkeypatch.setattr(restart, "_PROBE_AGAIN_SECONDS", 0)
    pod.engine_side.metrics = "vllm:tokens_total private"
    pod.direct(certify="1")
    await until(lambda: pod.report().obstacle)
    assert pod.report().obstacle.startswith("the probe stopped with ValueError at ")
    assert pod.report().obstacle in caplog.text and "private" not in caplog.text
    pod.engine_side.metrics = METRICS
    await until(lambda: pod.report().agent.probe)
    assert pod.report().obstacle is None


async def test_a_replay_that_raises_is_an_obstacle_and_leaves_no_client_running(pod, monkeypatch):
    async def ask(*_):
        if pod.agent.steering._replay.open_requests < 3:
            await asyncio.Event().wait()
        raise KeyError

    monkeypatch.setattr(pod.agent.engine, "ask", ask)
    pod.direct(mode=Mode.BLOCKS, trial="t", replay=Replayed(concurrency=3))
    await until(lambda: "the replay stopped with KeyError" in (pod.report().obstacle or ""))
    assert not pod.agent.steering._replay.open_requests


async def test_it_probes_and_replays_with_no_client(pod):
    pod.direct(certify="1")
    await until(lambda: pod.report().agent and pod.report().agent.probe)
    assert len(pod.report().agent.probe.answers) == 8 and all(pod.report().agent.probe.answers)
    pod.direct(mode=Mode.BLOCKS, trial="t", block_seconds=0.1, replay=Replayed(concurrency=2))
    await until(lambda: any(half.speculative.tokens for _, half in pod.agent.state.pairs))
    meter = pod.report().meter
    assert meter.replayed_requests and not meter.speculated_tokens and pod.report().agent.withheld
    pod.direct(mode=Mode.BLOCKS, trial="u", replay=Replayed(workload="/nowhere"))
    await until(lambda: "cannot be read" in (pod.report().obstacle or ""))
