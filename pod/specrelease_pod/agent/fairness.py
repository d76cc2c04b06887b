"""What keeps a stock engine's clients apart: their place in the queue, and the prefix cache.

Unless `SPECRELEASE_ALLOW_PRIORITY` is `true`, the agent drops headers that end in `-Priority`, and
drops `priority`: on vLLM if it is negative, and on the other engines always.

`cache_salt` and `prompt_cache_key` are sent as one `cache_salt`, which holds on the routes where
the engine reads one. If `SPECRELEASE_PREFIX_CACHE` is `false`, each request gets a random salt.
`--no-enable-prefix-caching` (vLLM) or `--disable-radix-cache` (SGLang) in `runtime.args` turns the
cache off for all.

llama.cpp has no salts, so no request reuses a prefix, and each turn of a chat reads the whole
conversation again. If all clients may know each other's prompts, put `--cache-prompt` in
`runtime.args`. A request with a salt then gets 400, as do all if `SPECRELEASE_PREFIX_CACHE` is
`false`.
"""

import secrets
from collections.abc import Iterable

from specrelease_api.engines import driver_of
from specrelease_api.wire import Json
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import invalid
from specrelease_pod.serving.salt import salt_of

_SALTS = ("cache_salt", "prompt_cache_key")


class Fairness:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._engine = config.bundle.runtime.engine
        self._driver = driver_of(config.bundle)

    def barred_headers(self, names: Iterable[str]) -> list[str]:
        """Such as X-Vllm-Priority and X-Override-Priority, which overrule the body."""
        barred = [name.lower() for name in names if name.lower().endswith("-priority")]
        return [] if self._config.allow_priority else barred

    def ranked(self, request: Json) -> Json:
        """A client may only step back. On SGLang the sign that does so depends on a flag."""
        priority = request.get("priority", 0)
        steps_back = self._engine == "vllm" and isinstance(priority, int) and priority >= 0
        if self._config.allow_priority or steps_back:
            return request
        return {name: value for name, value in request.items() if name != "priority"}

    def salted(self, request: Json) -> Json:
        for name in _SALTS:
            if not isinstance(request.get(name), str | None):
                raise invalid(name, f"{name} must be a string")
        salt = salt_of(*map(request.get, _SALTS))
        if not self._config.prefix_cache:
            salt = secrets.token_hex()
        if (change := self._driver.cache_fields(self._config.bundle, salt)) is None:
            why = "has no salts, and this release's runtime.args share its prefix cache"
            raise invalid("cache_salt", f"{self._engine} {why}")
        return request | change
