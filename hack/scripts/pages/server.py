"""docs/server.md: what a pod serves, from its route tables, request models and constants."""

import inspect
import json
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock

from aiohttp import web
from pydantic.fields import FieldInfo

from hack.scripts.pages.markdown import codes, document, table
from hack.scripts.pages.module_docs import attribute_docs, rule, terms
from specrelease_api.outcomes import LABELS
from specrelease_operator.manifests.stock_template import _LARGEST_BODY
from specrelease_pod.agent.plain_text import OF_SAMPLING
from specrelease_pod.agent.relayed import INFERENCE, generates
from specrelease_pod.depth import decision
from specrelease_pod.serving import config, malformed
from specrelease_pod.serving.hang import PATIENCE, Pulse
from specrelease_runtime import grammar
from specrelease_runtime.engine import settings
from specrelease_runtime.server import body, delivery, messages, options, schemas
from specrelease_runtime.server.admission import DEFAULT_COMPLETION_TOKENS
from specrelease_runtime.server.drills import Drills
from specrelease_runtime.server.routes import KEYLESS, Routes

_SERVER, _AGENT = "specrelease_runtime.server", "specrelease_pod.agent"
_SERVING = "specrelease_pod.serving"
_BODIES: dict[str, type[body.Body]] = {
    "completions": options.CompletionOptions,
    "chat": options.ChatOptions,
}
_DEFAULTS = config.Config(bundle=Mock(), host=None, port=0)
_FIELDS = {
    config.API_KEY_VARIABLE: "api_key",
    config.API_KEY_FILE_VARIABLE: "api_key_file",
    config.ALLOW_PRIORITY_VARIABLE: "allow_priority",
    config.ACCESS_LOG_VARIABLE: "access_log",
    config.PREFIX_CACHE_VARIABLE: "prefix_cache",
    config.RELAY_ROUTES_VARIABLE: "relay_routes",
    config.MAX_QUEUE_VARIABLE: "max_queue",
    config.MAX_BODY_VARIABLE: "max_body_bytes",
    config.HANG_VARIABLE: "hang_seconds",
    config.PROXY_LAG_VARIABLE: "proxy_lag_seconds",
}
# Each has a list of `- NAME (default): meaning`.
_OTHER_VARIABLES = (
    f"{_SERVER}.drills",
    "specrelease_runtime.engine.settings",
    "specrelease_runtime.remote.drafter",
    "specrelease_sandbox.home",
)


def page() -> str:
    return document(
        "# What a pod serves",
        "A pod runs [the built-in engine](runtime.md), or [a stock engine](engines.md) behind an "
        "agent. A *choice* is one of a request's `n` replies.",
        "## The built-in engine",
        "### Routes",
        table(("Route", "API key", "Answer"), _routes()),
        rule(f"{_SERVER}.routes"),
        "### Options",
        table(("Option", "Only in", "Default", "Range"), _options()),
        rule(f"{_SERVER}.options"),
        "### Options that are ignored or refused",
        f"Accepted with any value, and ignored: {codes(options.Options.labels)}. "
        f"In a message, so are {codes(messages.ChatMessage.labels)}.",
        table(("Accepted only as", "Options"), _neutral()),
        rule(f"{_SERVER}.body"),
        "### Special tokens in a chat",
        rule(f"{_SERVER}.markup:Markup"),
        "### Priority and the prefix cache",
        rule(f"{_SERVER}.admission"),
        "### JSON and tools",
        rule("specrelease_runtime.grammar:LarkGuide"),
        rule(f"{_SERVER}.schemas:ResponseFormat", "`response_format.type`", "The reply"),
        rule(f"{_SERVER}.options:ChatOptions", "`tool_choice`", "The reply"),
        rule(f"{_SERVER}.dialects", "Template", "A call"),
        "### Limits",
        table(("Limit", "Default", "Past it"), (*_engine_limits(), *_request_limits())),
        rule("specrelease_runtime.engine.scheduler:Scheduler"),
        rule(f"{_SERVER}.schemas"),
        "### Stopping",
        rule(f"{_SERVER}.front"),
        "## A stock engine's agent",
        "### Relayed routes",
        rule(f"{_AGENT}.relayed"),
        table(("Method", "Measured", "Paths"), _relayed()),
        rule(f"{_AGENT}.adapters:Loading"),
        rule(f"{_AGENT}.relay"),
        rule(f"{_AGENT}.routes"),
        "### Special tokens",
        rule(f"{_AGENT}.plain_text", "Checked", "Which"),
        f"Fields that only steer sampling are exempt: {codes(sorted(OF_SAMPLING))}.",
        "### Priority and salts",
        rule(f"{_AGENT}.fairness"),
        "## Every pod",
        "### API keys",
        rule(f"{_SERVING}.keys"),
        "### Outcomes",
        rule("specrelease_api.outcomes"),
        table(("Outcome", "When", "In `specrelease_requests_total`"), _outcomes()),
        "### Hangs",
        rule(f"{_SERVING}.hang"),
        table(("Engine", "Hangs when", "After about"), _hangs()),
        rule(f"{_AGENT}.watchdog"),
        rule(f"{_SERVING}.background"),
        "## Variables",
        rule(config.__name__),
        table(("Variable", "Default", "Meaning"), sorted(_variables())),
    )


def _routes() -> Iterator[tuple[str, ...]]:
    routes = Routes(_DEFAULTS, Mock(), Mock(), Mock(), Drills.__new__(Drills))
    for route in routes.app().router.routes():
        if route.method != "HEAD" and route.resource is not None:
            path, key = route.resource.canonical, "If one is set"
            text = route.handler.__doc__ or ""
            yield f"`{route.method} {path}`", "No" if path in KEYLESS else key, text


def _options() -> Iterator[tuple[str, ...]]:
    where: dict[tuple[str, str, str], list[str]] = {}
    for route, kind in _BODIES.items():
        for name, field in _fields(kind):
            where.setdefault((name, _default(field), _range(field)), []).append(route)
    for (name, default, bounds), routes in sorted(where.items()):
        if name == "max_tokens":
            default = f"{DEFAULT_COMPLETION_TOKENS} in completions"
        yield f"`{name}`", routes[0] if len(routes) == 1 else "", default, bounds


def _fields(kind: type[body.Body]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.default, body.Body):
            yield from ((f"{name}.{inner}", it) for inner, it in _fields(type(field.default)))
        else:
            yield name, field


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, [], {}) else f"`{json.dumps(default)}`"


def _range(field: FieldInfo) -> str:
    """Bounds that only keep an integer within a machine word are left out."""
    names = {"ge": "at least {}", "le": "at most {}", "max_length": "at most {:,} items"}
    bounds = {key: getattr(it, key) for it in field.metadata for key in names if hasattr(it, key)}
    if "ge" in bounds and "le" in bounds:
        return f"{bounds['ge']} to {bounds['le']}"
    return ", ".join(names[key].format(it) for key, it in bounds.items() if abs(it) < 2**31)


def _neutral() -> Iterator[tuple[str, str]]:
    groups: dict[str, dict[str, list[str]]] = {}
    for route, kind in _BODIES.items():
        for name, values in kind.neutral.items():
            if name not in kind.model_fields:
                group = groups.setdefault(codes(map(json.dumps, values)), {})
                group.setdefault(name, []).append(route)
    for shown, names in groups.items():
        only = {name: f" (in {it[0]})" if len(it) == 1 else "" for name, it in names.items()}
        yield shown, ", ".join(f"`{name}`{it}" for name, it in sorted(only.items()))


def _engine_limits() -> Iterator[tuple[str, str, str]]:
    yield (
        "Context, prompt and output (`runtime.maxContext`)",
        "The model's, or the KV cache if that is smaller",
        "400 `context_length_exceeded`",
    )
    yield (
        "Batch (`runtime.maxBatch`)",
        f"{settings.CPU_BATCH} choices on a CPU, {settings.GPU_BATCH} on a GPU",
        "They wait",
    )
    yield (
        f"Queue (`{config.MAX_QUEUE_VARIABLE}`)",
        f"{_DEFAULTS.max_queue} choices beyond the batch, with those that are being tokenized",
        "429",
    )
    yield (
        "KV cache (`runtime.kvCacheTokens`)",
        f"CPU: one context, a batch's drafts and {settings.CPU_PREFIX_TOKENS:,} tokens. GPU: "
        f"{settings.GPU_SHARE:.0%} of free memory, or {settings.GPU_SHARE_BESIDE_DRAFT:.0%} with a "
        f"draft model, but at most two full batches. A page has {settings.Settings().page_tokens} "
        "tokens",
        "The last in line is preempted, and resumes later",
    )
    yield (
        "Prompt tokens in one round",
        f"{settings.CPU_PREFILL_ROWS} on a CPU, {settings.GPU_PREFILL_ROWS:,} on a GPU",
        "They take further rounds",
    )
    yield (
        "Decisions of K",
        f"The latest {decision.LISTED} are listed and {decision.RECENT:,} kept, with "
        f"{decision.KEPT} more that disables name",
        "404 `decision_not_found`",
    )


def _request_limits() -> Iterator[tuple[str, str, str]]:
    idle = inspect.signature(web.RequestHandler).parameters["keepalive_timeout"].default
    yield f"Body (`{config.MAX_BODY_VARIABLE}`)", _mebibytes(_DEFAULTS.max_body_bytes), "413"
    yield (
        "In one request",
        f"{options.MAX_CHOICES} choices over all prompts, {options.MAX_STOPS} stop strings of "
        f"{options.MAX_STOP_LENGTH} characters, {body.MAX_VALUES:,} JSON values besides token IDs",
        "400",
    )
    yield (
        "A request's schemas",
        f"{schemas.MAX_GRAMMAR_BYTES >> 10} KiB, each {schemas.MAX_SCHEMA_DEPTH} levels of JSON "
        f"deep; {grammar.TRIAL_SECONDS} s of CPU time and {_mebibytes(grammar.TRIAL_BYTES)} to "
        "compile",
        "400 `schema_too_complex`",
    )
    yield (
        "Headers",
        f"{malformed.MAX_HEADERS}, of {malformed.MAX_LINE_BYTES:,} bytes each. The URL may be as "
        "long",
        "400 `too_many_headers` or `header_too_large`",
    )
    yield (
        "Sending a body, or a pause in reading the reply",
        f"{delivery.STALL_SECONDS:g} s",
        "408, or the connection is dropped",
    )
    yield "A connection with no request, or half of its headers", _duration(idle), "It is closed"


def _relayed() -> Iterator[tuple[str, str, str]]:
    groups: dict[tuple[str, bool], list[str]] = {}
    for method, path in map(str.split, INFERENCE):
        groups.setdefault((method, generates(method, path)), []).append(path)
    for (method, is_measured), paths in groups.items():
        yield f"`{method}`", "Yes" if is_measured else "No", codes(paths)


def _outcomes() -> Iterator[tuple[str, str, str]]:
    meanings = attribute_docs("specrelease_api.outcomes:RequestOutcome")
    for outcome, labels in LABELS.items():
        yield outcome.capitalize(), meanings[outcome.name], codes(labels)


def _hangs() -> Iterator[tuple[str, str, str]]:
    stalled = "Requests wait, no token comes, and"
    # Waiting for an answer that does not come makes each of the agent's checks twice as long.
    for engine, when, pulse, stretch in (
        ("Built-in", "It finishes no round or other step, and uses no CPU", Pulse.NONE, 1),
        ("Built-in", "It uses CPU, but finishes no step", Pulse.ALIVE, 1),
        ("Stock", f"{stalled} neither its health nor its metrics answer", Pulse.NONE, 2),
        ("Stock", f"{stalled} its token counters stand still", Pulse.ALIVE, 1),
        ("Stock", f"{stalled} only its health answers, as in a long step", Pulse.IN_A_STEP, 2),
    ):
        yield engine, when, _duration(_DEFAULTS.hang_seconds * PATIENCE[pulse] * stretch)


def _variables() -> Iterator[tuple[str, str, str]]:
    for constant, meaning in attribute_docs(config.__name__).items():
        name = getattr(config, constant)
        default: Any = getattr(_DEFAULTS, _FIELDS[name])
        shown = "none" if default in (None, ()) else f"`{json.dumps(default)}`"
        if name == _LARGEST_BODY["name"]:
            stock = _mebibytes(int(_LARGEST_BODY["value"]))
            shown = f"{_mebibytes(default)}, or {stock} for a stock engine"
        yield f"`{name}`", shown, meaning
    for module in _OTHER_VARIABLES:
        for term, meaning in terms(module):
            name, _, shown = term.partition(" (")
            yield name, shown.removesuffix(")"), meaning


def _mebibytes(count: int) -> str:
    return f"{count >> 20} MiB"


def _duration(seconds: float) -> str:
    return f"{seconds:g} s" if seconds < 60 else f"{seconds // 60:g} min"
