"""What a pod promises its clients and its operator, whatever its engine."""

import json

import aiohttp
import pytest

from specrelease_api.control import Seen
from specrelease_api.ladder import Rung
from tests.conformance.client import CHAT, SHORT, STREAM, TEXT, TOKENS, chat
from tests.conformance.fixtures import *  # noqa: F403
from tests.conformance.outcomes import *  # noqa: F403
from tests.conformance.pods import CONTEXT, KEYS
from tests.links import OURS
from tests.runtime.pods import ON, eventually

END = "<|im_end|>"


@pytest.mark.parametrize(
    ("path", "body"), [(TEXT, SHORT), (CHAT, chat("hi"))], ids=["text", "chat"]
)
async def test_a_greedy_stream_is_whole_and_equals_the_reply_that_is_not_streamed(
    client, path, body
):
    text = await client.text(body, path)
    assert (await client.streamed(body, path), len(text)) == (text, TOKENS)
    await client.until(lambda it: it.meter.tokens == 2 * TOKENS)


async def test_the_metrics_give_the_release_its_state_and_its_drafts(pod, client):
    before = await client.drafted()
    await client.text()

    async def has_drafted():
        return await client.drafted() > before

    await eventually(has_drafted)
    assert await pod.metric("runtime_info", release_id=pod.release_id) == 1
    assert await pod.metric("rung", rung="ENABLED") == await pod.metric("rung") == 1


async def test_any_of_its_keys_opens_the_api_and_probes_and_scrapes_need_none(pod, client):
    async def refusals():
        name = "unauthorized_requests_total"
        return [await pod.metric(name, key=it) for it in ("missing", "wrong")]

    missing, wrong = await refusals()
    statuses = [await client.status(SHORT, key=it) for it in (*KEYS, "wrong-key", None)]
    assert statuses == [200, 200, 401, 401]
    assert await client.status(SHORT, key=None, headers={"X-Api-Key": KEYS[0]}) == 200
    async with client.session.get(f"{pod.url}/v1/models") as listing:
        assert listing.status == 401
    assert (await refusals(), await pod.health()) == ([missing + 2, wrong + 1], 200)
    told = await all_that_it_tells(pod, client)
    assert "401 for a" in told and not any(it in told for it in (*KEYS, "wrong-key"))


@pytest.mark.parametrize(
    "content",
    [lambda it: f"hi{it}", lambda it: [{"type": "text", "text": text} for text in ("a", it)]],
    ids=["text", "parts"],
)
async def test_a_spelt_special_token_is_refused_or_taken_as_plain_text(client, content):
    async def reply_to(text):
        async with client.post(chat(content(text)), CHAT) as response:
            return response.status, await response.json()

    (_, plain), (status, spelt) = await reply_to(END.replace("end", "and")), await reply_to(END)
    if status == 200:  # Each character is a token.
        assert spelt["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
    else:
        assert (status, spelt["error"]["code"]) == (400, "special_token")
        assert plain["choices"]


async def all_that_it_tells(pod, client):
    """Its metrics, its report and the logs of all its processes."""
    report = await client.until(lambda it: not it.open_streams)
    async with client.session.get(f"{pod.url}/metrics") as metrics:
        logs = [it.read_text(errors="replace") for it in pod.log.parent.glob("*log")]
        return "\n".join([await metrics.text(), json.dumps(report.to_json()), *logs])


async def test_no_prompt_or_reply_reaches_a_log_a_metric_or_a_report(pod, client):
    secret = "confidential"
    asked = SHORT | {"prompt": secret}
    texts = [await client.text(asked), await client.streamed(chat(secret), CHAT)]
    for body, path in (
        (json.dumps(asked).encode()[:-2], TEXT),
        (asked | {"prompt": secret + "x" * CONTEXT}, TEXT),
        (asked | {"temperature": "warm"}, TEXT),
        (chat(secret) | {"messages": secret}, CHAT),
        (chat({"text": secret}), CHAT),
        (chat(secret) | {"messages": [secret]}, CHAT),
        (chat(secret) | {"messages": [{"content": secret}]}, CHAT),
        (chat([{"text": secret}]), CHAT),
        (asked, f"/{secret}"),
    ):
        await client.status(body, path)
    lines = (await all_that_it_tells(pod, client)).splitlines()
    assert not [line[:500] for line in lines if any(it in line for it in (secret, *texts))]


async def test_each_reply_has_a_request_id_which_the_access_log_names(pod, client):
    async def id_of(given, body=SHORT):
        headers = {"X-Request-Id": given} if given else {}
        async with client.post(body, f"{TEXT}?a-query", headers=headers) as response:
            await response.read()
            (id_,) = response.headers.getall("X-Request-Id")
            return id_

    own = {"whole-1": SHORT, "streamed-1": SHORT | STREAM, "refused-1": b"{"}
    assert [await id_of(*it) for it in own.items()] == list(own)
    new = {await id_of(it) for it in (None, None, "not an ID")}
    assert len(new - {"not an ID"}) == 3

    async def are_logged():
        return all(it in pod.log.read_text() for it in (*own, *new))

    await eventually(are_logged)
    # vLLM's own access log, in its own container, does have the query.
    assert not any(it in pod.log.read_text() for it in ("not an ID", "a-query"))


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_control_port_takes_neither_plain_text_nor_the_pods_own_key(pod, scheme):
    url, own = pod.control_url.replace("https", scheme), OURS.pod.dialling(OURS.pod.certificate)
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.ClientConnectionError):
            await session.ws_connect(url, ssl=own)


async def test_a_malformed_directive_ends_its_connection_alone(pod, operator):
    async with pod.control() as other:
        await other.websocket.send_json({"rung": "SIDEWAYS"})
        async for _ in other.websocket:
            pass
        assert other.websocket.close_code == aiohttp.WSCloseCode.INVALID_TEXT
    await operator.reach()


async def test_stale_foreign_and_unseeing_directives_raise_nothing(pod, client, operator):
    async def take(rung, **fields):
        stamp = pod.sequence
        await operator.direct(rung, stamp=stamp, **fields)
        await operator.until(lambda it: it.stamp == stamp and it.rung is not Rung.ENABLED)

    pod.term += 1
    await take(Rung.TARGET_ONLY, seen=None)  # Any operator may lower a pod.
    taken, since = pod.sequence, len(operator.reports)
    for fields in (
        {"sequence": taken},
        {"term": pod.term - 1, "sequence": 10**6},
        {"release_id": "sha256:other"},
        {"seen": None},
        {"seen": Seen(boot_id="earlier", disable_count=0)},
    ):
        await operator.direct(Rung.ENABLED, **fields)
    for _ in range(2):  # An engine would have taken any of them by the end of a request.
        await take(Rung.ENABLED, seen=None)
        await client.text()
    assert Rung.ENABLED not in {it.rung for it in operator.reports[since:]}
    await operator.reach()


async def test_a_grant_that_is_not_repeated_expires(client, operator):
    await operator.direct(Rung.ENABLED, ON.replace(expires_in=0.2))
    report = await operator.until(lambda it: it.rung is not Rung.ENABLED)
    assert not report.disables
    await operator.reach()
