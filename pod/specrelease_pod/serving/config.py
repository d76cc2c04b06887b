"""How a server is run, beside the bundle that it serves.

In a release, set these on the container `runtime` in `spec.template`.
"""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from specrelease_api.bundle import Bundle
from specrelease_api.drafter import Drafters
from specrelease_api.receipts import Profile
from specrelease_api.triggers import Triggers

API_KEY_VARIABLE = "SPECRELEASE_API_KEY"
"""The API keys that clients need, one on each line."""
API_KEY_FILE_VARIABLE = "SPECRELEASE_API_KEY_FILE"
"""A file of more keys, or a folder of such files, such as a mounted Secret. It is reread within a
second of a change, so keys can change with no restart."""
ALLOW_PRIORITY_VARIABLE = "SPECRELEASE_ALLOW_PRIORITY"
"""Lets a client's `priority` put it ahead of those that give none."""
ACCESS_LOG_VARIABLE = "SPECRELEASE_ACCESS_LOG"
"""Logs a line for each request."""
PREFIX_CACHE_VARIABLE = "SPECRELEASE_PREFIX_CACHE"
"""With `false`, no request reuses another's cached prefix."""
RELAY_ROUTES_VARIABLE = "SPECRELEASE_RELAY_ROUTES"
"""More of a stock engine's routes for its agent to relay, such as `GET /server_info,
/v1/responses/*`. With no method, any is relayed. A last `/*` stands for all that is below."""
MAX_QUEUE_VARIABLE = "SPECRELEASE_MAX_QUEUE"
"""Choices that may wait beyond a full batch of the built-in engine."""
MAX_BODY_VARIABLE = "SPECRELEASE_MAX_BODY_BYTES"
"""The largest request body, in bytes."""
HANG_VARIABLE = "SPECRELEASE_HANG_SECONDS"
"""In a pod, how long an engine may show no sign of life."""
PROXY_LAG_VARIABLE = "SPECRELEASE_PROXY_LAG_SECONDS"
"""A stopping pod serves until no request has come for this long and its streams have ended. Raise
it behind a proxy that is slow to notice, such as a cloud load balancer."""
DEFAULT_HANG_SECONDS = 30
DEFAULT_PROXY_LAG_SECONDS = 2
DEFAULT_MAX_QUEUE = 256
DEFAULT_MAX_BODY_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class ControlPort:
    port: int
    tls: ssl.SSLContext
    """It admits the operator alone."""
    state_folder: Path
    kubelet_port: int
    """Only a stock engine's agent opens it."""


@dataclass(frozen=True, slots=True)
class Config:
    bundle: Bundle
    host: str | None
    """None is every interface."""
    port: int
    control: ControlPort | None = None
    """Without a control port, the server enables speculation by itself."""
    served_names: tuple[str, ...] = ()
    api_key: str | None = field(default=None, repr=False)
    """One key on each line."""
    max_queue: int = DEFAULT_MAX_QUEUE
    """Choices that may wait beyond a full batch."""
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    triggers: Triggers = field(default_factory=Triggers)
    """Where there is a control port, directives bring them instead."""
    drill_token: str | None = field(default=None, repr=False)
    """Without one, drills are refused."""
    profile: Profile | None = None
    """With none, the engine measures a short one if its policy needs it."""
    drafters: Drafters | None = None
    """Where there is a control port, directives bring them instead."""
    hang_seconds: float = DEFAULT_HANG_SECONDS
    """How long the engine may show no sign of life."""
    proxy_lag_seconds: float = DEFAULT_PROXY_LAG_SECONDS
    """Proxies learn late that a pod is going, and send it requests meanwhile."""
    api_key_file: Path | None = None
    """More keys, which may change while the server runs."""
    allow_priority: bool = False
    """Whether a client may put itself ahead of those that ask for nothing."""
    prefix_cache: bool = True
    access_log: bool = False
    relay_routes: tuple[str, ...] = ()
    """A stock engine's routes that clients may reach, besides those of inference."""
    special_tokens: tuple[str, ...] = field(default=(), repr=False)
    """Those that a stock engine's chats may not spell."""

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.served_names, self.bundle.target.model)))
