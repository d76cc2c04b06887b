"""Which of an engine's routes clients may reach. Others replace weights or end others' requests."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from specrelease_pod.serving.config import RELAY_ROUTES_VARIABLE
from specrelease_pod.serving.errors import ApiError
from specrelease_pod.serving.listening import FatalError

COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
JSON_ROUTES = (
    *COMPLETIONS,
    *("/v1/chat/completions/batch", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/embeddings", "/v1/classify", "/v1/score", "/v1/rerank", "/v1/reranking"),
    *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
    *("/generate", "/completion", "/infill", "/embedding"),
)
_INFERENCE = (
    *(f"POST {path}" for path in (*JSON_ROUTES, "/v1/audio/transcriptions")),
    *("GET /v1/models", "GET /v1/models/*"),
)
_ROUTE = re.compile(r"(?:([A-Z]+) +)?(/[^\s*]*)((?<=/)\*)?")
# What a server could resolve, decode again or cut off, and so arrive at another route.
_AMBIGUOUS = re.compile(r"//|/\.\.?(/|$)|[\\%?#;\x00-\x1f\x7f]")


class Relayed:
    def __init__(self, named: Iterable[str]) -> None:
        """Raises FatalError."""
        self._routes = [_parse(it) for it in (*_INFERENCE, *named)]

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


def _parse(route: str) -> tuple[str | None, re.Pattern[str]]:
    if not (parts := _ROUTE.fullmatch(route)) or _AMBIGUOUS.search(parts[2]):
        forms = "/path, GET /path or /path/*"
        raise FatalError(f"{RELAY_ROUTES_VARIABLE} has {route!r}, which is not like {forms}")
    method, path, below = parts.groups()
    return method, re.compile(re.escape(path) + (".+" if below else ""))
