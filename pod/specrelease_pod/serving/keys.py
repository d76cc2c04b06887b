"""The API keys that a serving port accepts. None reaches a log, a metric or an error.

With a key set, a client sends it as a bearer token or in `X-Api-Key`. A server does not start with
an empty key or file; a file that is emptied or removed later revokes its keys. Each 401 counts in
`specrelease_unauthorized_requests_total`. At most one in ten seconds is logged, with the client's
address and the count so far, and never the key.

A stock engine's agent asks for these keys on every relayed route. If none is set, it asks for the
engine's own, `VLLM_API_KEY` or `LLAMA_API_KEY`. If both are, clients need the first, and the agent
gives the engine its own.
"""

import hmac
import logging
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from aiohttp import web

from specrelease_api.pod import token_hash
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError
from specrelease_pod.serving.listening import FatalError
from specrelease_pod.serving.request_metrics import RequestMetrics

REREAD_SECONDS = 1.0
_LOG_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Keys:
    def __init__(
        self, config: Config, metrics: RequestMetrics, fallback: Sequence[str] = ()
    ) -> None:
        """`fallback` applies if `config` names neither a key nor a file. Raises FatalError."""
        given = config.api_key.split("\n") if config.api_key else []
        self._path = config.api_key_file
        self._given = _hashes(given if given or self._path else fallback)
        self._metrics = metrics
        self._filed, problem = _read(self._path) if self._path else (frozenset[str](), None)
        if problem:
            raise FatalError(problem)
        self._read_at = time.monotonic()
        self._logged_at = -math.inf
        self._refused = 0

    def check(self, request: web.Request) -> None:
        if not self._given and not self._path:
            return
        self._reread()
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        # Anthropic's clients send the second.
        sent = token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")
        offered, accepted = _hashes(sent), self._given | self._filed
        if not any(hmac.compare_digest(one, other) for one in offered for other in accepted):
            self._note_refusal("wrong" if offered else "missing", request.remote)
            raise ApiError(401, "invalid_api_key", "a valid API key is needed")

    def _reread(self) -> None:
        """A file that is emptied or removed revokes its keys. It never opens the port."""
        if self._path and time.monotonic() >= self._read_at + REREAD_SECONDS:
            before, self._read_at = self._filed, time.monotonic()
            self._filed, problem = _read(self._path)
            if self._filed != before:
                _log.info("the API keys in %s changed: there are %d", self._path, len(self._filed))
                if problem:
                    _log.error("%s", problem)

    def _note_refusal(self, reason: str, peer: str | None) -> None:
        self._metrics.unauthorized.labels(reason).inc()
        self._refused += 1
        if (now := time.monotonic()) >= self._logged_at + _LOG_SECONDS:
            self._logged_at = now
            _log.warning("401 for a %s API key from %s (%d so far)", reason, peer, self._refused)


def _hashes(keys: Iterable[str]) -> frozenset[str]:
    return frozenset(token_hash(key) for key in map(str.strip, keys) if key)


def _read(path: Path) -> tuple[frozenset[str], str | None]:
    """The keys of a file, or of a folder's files, and why there are none."""
    try:
        # A mounted Secret has the kubelet's own entries too, whose names start with two dots.
        files = (
            [it for it in path.iterdir() if it.is_file() and not it.name.startswith(".")]
            if path.is_dir()
            else [path]
        )
        keys = _hashes(key for it in files for key in it.read_text("utf-8-sig").split("\n"))
    except OSError as error:
        return frozenset(), f"cannot read the API keys in {path}: {error.strerror}"
    except UnicodeError:
        return frozenset(), f"the API keys in {path} are not UTF-8 text"
    return keys, None if keys else f"{path} holds no API key"
