"""A pod as its clients and its operator see it."""

import asyncio
import contextlib
import json

import aiohttp

from specrelease_evidence.evaluation.client import event_data
from tests.conformance.pods import CONTEXT, KEYS, NAME
from tests.runtime.pods import eventually

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
TOKENS = 64
GREEDY = {"model": NAME, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
SHORT = GREEDY | {"prompt": "!#$%&()*+,-./0 " * 2}
ENDLESS = SHORT | {"max_tokens": CONTEXT - 100}
STREAM = {"stream": True}


def chat(content):
    return GREEDY | {"messages": [{"role": "user", "content": content}]}


def text_of(choice):
    return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""


class Client:
    def __init__(self, pod, session):
        self.pod, self.session = pod, session

    def post(self, body, path=TEXT, key=KEYS[0], headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json", **dict(headers)}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        return self.session.post(self.pod.url + path, data=data, headers=headers)

    async def status(self, body, path=TEXT, **options):
        async with self.post(body, path, **options) as response:
            await response.read()
            return response.status

    async def text(self, body=SHORT, path=TEXT):
        async with self.post(body, path) as response:
            assert response.status == 200, await response.text()
            return text_of((await response.json())["choices"][0])

    async def streamed(self, body=SHORT, path=TEXT):
        """The text of a stream, which must be whole."""
        async with self.post(body | STREAM, path) as response:
            *events, last = filter(None, [event_data(it) async for it in response.content])
        choices = [choice for it in events for choice in json.loads(it)["choices"]]
        assert (choices[-1]["finish_reason"], last.strip()) == ("length", b"[DONE]")
        return "".join(map(text_of, choices))

    @contextlib.asynccontextmanager
    async def load(self):
        """Gives the replies so far of two clients that keep asking."""

        async def keep_asking():
            while not stopping:
                replies.append(await self.streamed())

        replies, stopping = [], False
        async with asyncio.TaskGroup() as tasks:
            for _ in range(2):
                tasks.create_task(keep_asking())
            yield replies
            stopping = True

    async def drafted(self):
        """By the engine's own count."""
        return await self.pod.metric("draft_tokens_total")

    async def until(self, condition):
        """A new connection is told at once, and an old one only at its next heartbeat."""

        async def report():
            async with self.pod.control() as other:
                return condition(other.last) and other.last

        return await eventually(report)


@contextlib.asynccontextmanager
async def client_of(pod):
    async with aiohttp.ClientSession() as session:
        yield Client(pod, session)
