"""One streamed request to an OpenAI-compatible endpoint, timed. Its text stays in memory."""

import asyncio
import errno
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import aiohttp
from yarl import URL

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.wire import Json
from specrelease_evidence.evaluation.design import EvaluationError
from specrelease_evidence.evaluation.experiment import ReplyOutcome

_REPLY_LIMIT = 64 << 20
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)


@dataclass(frozen=True)
class ModelServer:
    name: str
    base: URL = field(repr=False)
    """Up to and including `/v1`."""
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str, name: str, model: str | None, api_key: str | None) -> "ModelServer":
        """From `[NAME=]URL[#MODEL]`."""
        if named := re.fullmatch(r"([^:/]+)=(.+)", text):
            name, text = named.groups()
        if not re.fullmatch(r"[^\W_][\w.=+ -]{0,39}", name):
            raise EvaluationError("a policy's name is up to 40 letters, digits, spaces and .=+-_")
        try:
            url = URL(text if "://" in text else f"http://{text}")
        except ValueError as error:
            raise EvaluationError(f"{name}: the URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise EvaluationError(f"{name}: the URL must be like http://HOST:PORT")
        if api_key and (url.user or not api_key.isprintable()):
            raise EvaluationError(f"{name}: --api-key must be one line, and the URL have no user")
        path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
        path += "" if re.search(r"/v\d", path) else "/v1"
        return cls(name, url.with_path(path).with_query(url.query), url.fragment or model, api_key)

    def url(self, path: str) -> URL:
        return (self.base / path).with_query(self.base.query)

    def session(self) -> aiohttp.ClientSession:
        """With no limit on connections, which would close an open loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )


@dataclass(slots=True)
class TimedReply:
    """Filled in as the stream comes, so that a cancelled request keeps what it had."""

    due: float
    sent: float = field(default_factory=monotonic)
    outcome: ReplyOutcome = ReplyOutcome.CANCELLED
    status: int | None = None
    first: float | None = None
    last: float = 0
    ended: float = 0
    finish: str | None = None
    fingerprint: str | None = None
    tokens: int | None = None
    prompt_tokens: int | None = None
    accepted: int | None = None
    proposed: int | None = None
    pieces: list[str] = field(default_factory=list, repr=False)
    logprobs: list[tuple[str, float]] = field(default_factory=list, repr=False)
    problem: str = field(default="", repr=False)
    """In the endpoint's words, which may quote the prompt."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


async def send(
    session: aiohttp.ClientSession,
    endpoint: ModelServer,
    body: Json,
    reply: TimedReply,
    patience: float,
) -> None:
    url = endpoint.url("chat/completions" if "messages" in body else "completions")
    try:
        async with (
            asyncio.timeout(patience),
            session.post(url, json={"model": endpoint.model} | body, allow_redirects=False) as it,
        ):
            reply.status = it.status
            reply.outcome = await (_read(it, reply) if it.status == 200 else _refusal(it, reply))
    except TimeoutError:
        reply.outcome, reply.problem = (
            ReplyOutcome.TIMEOUT,
            f"no whole reply came in {patience:g} s",
        )
    except (aiohttp.ClientError, OSError) as error:
        unsent = getattr(error, "errno", None) in _OUT_OF_SOCKETS
        reply.outcome, reply.problem = (
            ReplyOutcome.UNSENT if unsent else ReplyOutcome.FAILED,
            str(error),
        )
    except _MALFORMED:
        reply.outcome, reply.problem = ReplyOutcome.FAILED, "the stream is not in OpenAI's format"
    finally:
        reply.ended = monotonic()


async def get(session: aiohttp.ClientSession, url: URL) -> str:
    async with asyncio.timeout(10), session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise aiohttp.ClientError(f"HTTP {response.status}")
        return b"\n".join([line async for line in _lines(response)]).decode(errors="replace")


async def with_model(endpoint: ModelServer) -> ModelServer:
    """The first model that it lists, unless one was named."""
    if endpoint.model:
        return endpoint
    try:
        async with endpoint.session() as session:
            listing = json.loads(await get(session, endpoint.url("models")))
        return replace(endpoint, model=str(listing["data"][0]["id"]))
    except aiohttp.ClientConnectorError as error:
        raise EvaluationError(f"{endpoint.name}: {error}") from None
    except (aiohttp.ClientError, TimeoutError, *_MALFORMED) as error:
        cause = f" ({error})" if isinstance(error, aiohttp.ClientError) else ""
        hint = "--api-key" if re.search("HTTP 40[13]", cause) else "the URL, or give --model"
        raise EvaluationError(
            f"{endpoint.name}: {endpoint.base.path}/models lists no model{cause}; check {hint}"
        ) from None


def event_data(line: bytes) -> bytes:
    """Of one line of server-sent events. Empty for a comment, a blank line or another field."""
    field_name, _, data = line.partition(b":")
    return data.strip() if field_name == b"data" else b""


async def _refusal(response: aiohttp.ClientResponse, reply: TimedReply) -> ReplyOutcome:
    words = (await response.content.read(400)).decode(errors="replace")
    reply.problem = f"HTTP {response.status}: {words}"
    if response.status == 429:
        return ReplyOutcome.SHED
    return ReplyOutcome.REFUSED if 400 <= response.status < 500 else ReplyOutcome.FAILED


async def _read(response: aiohttp.ClientResponse, reply: TimedReply) -> ReplyOutcome:
    done = False
    async for line in _lines(response):
        data = event_data(line)
        done = done or b"[DONE]" in (data, line.strip())
        if done or not data:
            continue
        chunk = json.loads(data)
        if chunk.get("error") or chunk.get("object") == "error":
            reply.problem = str(chunk.get("error", chunk))[:400]
            return ReplyOutcome.FAILED
        _add_chunk(chunk, reply)
    if reply.finish in ("abort", "error") or not (reply.finish or (done and reply.pieces)):
        reply.problem = "the stream was cut short, or the reply was not a stream"
        return ReplyOutcome.FAILED
    return ReplyOutcome.COMPLETED


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    pending, size = bytearray(), 0
    async for data in response.content.iter_any():
        if (size := size + len(data)) > _REPLY_LIMIT:
            raise aiohttp.ClientPayloadError("the reply is larger than 64 MiB")
        pending += data
        if b"\n" in data:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield bytes(line)
    yield bytes(pending)


def _add_chunk(chunk: Json, reply: TimedReply) -> None:
    now = monotonic()
    if fingerprint := chunk.get("system_fingerprint"):
        reply.fingerprint = str(fingerprint)
    for choice in chunk.get("choices") or ():
        if piece := _text_of(choice):
            reply.pieces.append(piece)
            reply.first = reply.first or now
        if piece or choice.get("finish_reason"):
            reply.last = now
        reply.finish = choice.get("finish_reason") or reply.finish
        reply.logprobs += _logprobs_of(choice.get("logprobs") or {})
    if usage := chunk.get("usage"):
        reply.tokens = _count(usage.get("completion_tokens"))
        reply.prompt_tokens = _count(usage.get("prompt_tokens"))
        if drafts := usage.get("speculation"):
            reply.accepted = int(drafts["accepted"])
            reply.proposed = reply.accepted + int(drafts["rejected"])
    if "draft_n" in (timings := chunk.get("timings") or {}):  # llama.cpp's.
        reply.accepted, reply.proposed = int(timings["draft_n_accepted"]), int(timings["draft_n"])


def _text_of(choice: Json) -> str:
    delta = choice.get("delta") or {}
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = (
        choice.get("text"),
        delta.get("reasoning_content") or delta.get("reasoning"),
        delta.get("content"),
        *(call.get(key) for call in calls for key in ("name", "arguments")),
    )
    return "".join(filter(None, parts))


def _logprobs_of(logprobs: Json) -> list[tuple[str, float]]:
    if "tokens" in logprobs:
        pairs = list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
    else:
        pairs = [(it["token"], it["logprob"]) for it in logprobs.get("content") or ()]
    return [(token, float(logprob)) for token, logprob in pairs]


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 32 else None


async def bundle_of(endpoint: ModelServer, fingerprint: str | None) -> Json | None:
    """What `specrelease serve` runs, if that is what gave the replies. Other servers do not say."""
    with suppress(aiohttp.ClientError, TimeoutError, *_MALFORMED):
        async with endpoint.session() as session:
            text = await get(session, endpoint.base.parent / "bundle")
        if release_id(bundle := Bundle.model_validate_json(text)) == fingerprint:
            return bundle.model_dump(mode="json", exclude_none=True, exclude_defaults=True)
    return None
