"""Which of an engine's routes clients may reach. Others replace weights or end others' requests.

Engines have routes that replace weights, end others' requests or show their prompts, so the agent
relays only these, and those in `SPECRELEASE_RELAY_ROUTES`. Any other gets 404 `route_not_relayed`.
WebSockets and gRPC are not relayed.

A path is decoded once before it is compared. One that then has `//`, a `.` or `..` segment, `%`,
`;`, `?`, `#`, a backslash or a control character is never relayed.
"""

import re
from collections.abc import Iterable
from urllib.parse import quote

from specrelease_api.wire import Json
from specrelease_pod.serving.config import RELAY_ROUTES_VARIABLE
from specrelease_pod.serving.errors import ApiError
from specrelease_pod.serving.listening import FatalError

_JSON_ROUTES = (
    *("/v1/completions", "/v1/chat/completions"),
    *("/v1/chat/completions/batch", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/reranking"),
    *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
    *("/generate", "/completion", "/infill", "/embedding"),
)
INFERENCE = (
    *(f"POST {path}" for path in (*_JSON_ROUTES, "/v1/audio/transcriptions")),
    *("GET /v1/models", "GET /v1/models/*"),
)
# By their ends, so that they also know the other names that a release may relay.
_GENERATES = re.compile(
    r"/(completions?(/batch)?|responses|messages|generate|infill|transcriptions)$"
)
_WRAPS_TEXT = re.compile(r"/(responses|score|rerank|reranking|transcriptions)$")
_ROUTE = re.compile(r"(?:([A-Z]+) +)?(/[^\s*]*)((?<=/)\*)?")
# What a server could resolve, decode again or cut off, and so arrive at another route.
_AMBIGUOUS = re.compile(r"//|/\.\.?(/|$)|[\\%?#;\x00-\x1f\x7f]")


class Relayed:
    def __init__(self, named: Iterable[str]) -> None:
        """Raises FatalError."""
        self._routes = [_parse(it) for it in (*INFERENCE, *named)]

    def path_for(self, method: str, path: str) -> str:
        """From a decoded path. The engine gets the one that was checked, not the client's bytes."""
        # OPTIONS is a browser's question about a route, and runs none of it.
        is_listed = any(
            (only is None or method in (only, "OPTIONS")) and pattern.fullmatch(path)
            for only, pattern in self._routes
        )
        if not is_listed or _AMBIGUOUS.search(path):
            message = f"only inference routes are relayed, and those in {RELAY_ROUTES_VARIABLE}"
            raise ApiError(404, "route_not_relayed", message)
        return quote(path, safe="/:@", errors="replace")


def generates(method: str, path: str) -> bool:
    return method == "POST" and bool(_GENERATES.search(path))


def infers(method: str, path: str) -> bool:
    return generates(method, path) or (method == "POST" and path in _JSON_ROUTES)


def is_templated(path: str, request: Json) -> bool:
    """On other routes the client writes the whole prompt, special tokens and all."""
    given = request.get("input")
    has_turns = isinstance(given, list) and any(
        isinstance(it[0] if isinstance(it, list) and it else it, dict) for it in given
    )
    return has_turns or "messages" in request or bool(_WRAPS_TEXT.search(path))


def _parse(route: str) -> tuple[str | None, re.Pattern[str]]:
    if not (parts := _ROUTE.fullmatch(route)) or _AMBIGUOUS.search(parts[2]):
        forms = "/path, GET /path or /path/*"
        raise FatalError(f"{RELAY_ROUTES_VARIABLE} has {route!r}, which is not like {forms}")
    method, path, below = parts.groups()
    return method, re.compile(re.escape(path) + (".+" if below else ""))
