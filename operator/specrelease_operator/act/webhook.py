"""Posts the log in Slack's format, from a queue, so that no rollback waits for a chat server."""

import asyncio
import html
import logging
from http import HTTPStatus
from pathlib import Path

import aiohttp

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Scope, Trigger
from specrelease_api.log_entry import LogEntrySpec
from specrelease_api.runbook import RUNBOOK, UNKNOWN
from specrelease_api.wire import Json
from specrelease_operator.metrics import POSTS, ReleaseKey

log = logging.getLogger(__name__)

_MOST_WAITING = 10_000
_MOST_IN_A_POST = 25
_RETRY_SECONDS = (1.0, 5.0, 25.0)
_LONGEST_RETRY_AFTER = 60


class Webhook:
    def __init__(
        self, url_file: str, session: aiohttp.ClientSession, events: tuple[str, ...]
    ) -> None:
        """The URL is a secret. It is read again for each post, and never logged."""
        self._url_file = url_file
        self._session = session
        self._events = events
        self._waiting: asyncio.Queue[str] = asyncio.Queue(_MOST_WAITING)

    def offer(self, release: ReleaseKey, told: DisableEventSpec | LogEntrySpec) -> None:
        event = told.event if isinstance(told, LogEntrySpec) else "Disabled"
        if not self._url_file or event not in self._events:
            return
        lines = _entry(release, told) if isinstance(told, LogEntrySpec) else _disable(release, told)
        # Slack reads <...> as a link or a mention, even where it reads no other markup.
        text = html.escape("\n".join(lines), quote=False)
        try:
            self._waiting.put_nowait(text)
        except asyncio.QueueFull:
            POSTS.labels("dropped").inc()

    async def keep_posting(self) -> None:
        while True:
            texts = [await self._waiting.get()]
            # Slack takes about one post a second, and a stop of the cluster makes thousands.
            if self._waiting.qsize() + 1 >= _MOST_IN_A_POST:
                texts += [self._waiting.get_nowait() for _ in range(_MOST_IN_A_POST - 1)]
            why = await self._deliver({"text": "\n\n".join(texts), "mrkdwn": False})
            POSTS.labels("failed" if why else "sent").inc(len(texts))
            if why:
                log.warning("cannot post to the webhook: %s", why)

    async def _deliver(self, message: Json) -> str | None:
        """Returns why it gave up."""
        for pause in (*_RETRY_SECONDS, 0):
            try:
                url = (await asyncio.to_thread(Path(self._url_file).read_text)).strip()
                async with self._session.post(url, json=message, allow_redirects=False) as reply:
                    status, asked = reply.status, reply.headers.get("Retry-After", "")
            except (aiohttp.ClientError, OSError, ValueError) as error:
                why = type(error).__name__  # Its own words could quote the URL.
            else:
                if status < HTTPStatus.MULTIPLE_CHOICES:
                    return None
                why = f"it answered {status}"
                if (
                    status < HTTPStatus.INTERNAL_SERVER_ERROR
                    and status != HTTPStatus.TOO_MANY_REQUESTS
                ):
                    break
                if pause and asked.isdecimal():
                    pause = min(float(asked), _LONGEST_RETRY_AFTER)
            await asyncio.sleep(pause)
        return why


def _entry(release: ReleaseKey, it: LogEntrySpec) -> tuple[str, ...]:
    namespace, name = release
    lines = (
        f"{namespace}/{name}: {it.event}{f' by {it.by}' if it.by else ''}: {it.message}",
        it.reason and f"Reason: {it.reason}",
        it.release_id and f"Release ID {it.release_id}",
        f"Next: kubectl specrelease status {name} -n {namespace}",
    )
    return tuple(" ".join(line.split()) for line in lines if line)


def _disable(release: ReleaseKey, event: DisableEventSpec) -> tuple[str, ...]:
    (namespace, name), entry = release, RUNBOOK.get(event.reason_code, UNKNOWN)
    where = "" if event.scope is Scope.RELEASE else f" in pod {event.pod}"
    how = "by hand" if event.trigger is Trigger.MANUAL else "automatically"
    how += " (a drill)" if event.drill else ""
    return (
        f"{namespace}/{name}: speculation was disabled{where} {how}",
        f"{event.reason_code}: {event.message}",
        entry.meaning,
        f"Release ID {event.release_id}, failure epoch {event.failure_epoch}",
        f"Next: kubectl specrelease why {name} -n {namespace}",
    )
