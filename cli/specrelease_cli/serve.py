"""`specrelease serve`: the runtime with no cluster."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Option

if TYPE_CHECKING:
    from specrelease_api.bundle import Bundle

_RUNTIME_PACKAGES = ("jinja2", "safetensors", "tokenizers", "torch")


class Verifier(StrEnum):
    COUPLED = "coupled"
    REJECTION = "rejection"


def serve(
    target: Annotated[str, Option(help="A Hugging Face repository, or a folder.")],
    proposer: Annotated[str, Option(help="none, ngram, or a draft model.")] = "none",
    depth: Annotated[
        int | None,
        Option(min=0, help="Fix K, the drafts in a round. Unset, it adapts, up to 5."),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    revision: Annotated[str | None, Option(help="The target's branch, tag or commit.")] = None,
    verifier: Annotated[Verifier, Option(help="How drafts are accepted.")] = Verifier.COUPLED,
    served_model_name: Annotated[
        list[str] | None, Option(help="Another name that requests may give. Repeatable.")
    ] = None,
    max_batch: Annotated[int | None, Option(help="The most choices decoded together.")] = None,
    max_context: Annotated[int | None, Option(help="The most tokens in a request.")] = None,
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the KV cache.")] = None,
    audit_percent: Annotated[
        float, Option(help="The share of speculative requests that the target scores again.")
    ] = 1.0,
    max_queue: Annotated[
        int,
        Option(min=0, envvar="SPECRELEASE_MAX_QUEUE", help="Choices that may wait for the batch."),
    ] = 256,
    max_body_bytes: Annotated[
        int, Option(min=1, envvar="SPECRELEASE_MAX_BODY_BYTES", help="The largest request body.")
    ] = 4 << 20,
    api_key: Annotated[
        str | None, Option(envvar="SPECRELEASE_API_KEY", help="Require this bearer token.")
    ] = None,
    triggers: Annotated[
        str | None, Option(help="A YAML file with a release, or with its spec.triggers alone.")
    ] = None,
    drill_token: Annotated[
        str | None,
        Option(envvar="SPECRELEASE_DRILL_TOKEN", help="Let whoever has it inject faults."),
    ] = None,
) -> None:
    """Serve a model over the OpenAI API, with no cluster."""
    from specrelease_runtime.signals import exit_on_signal

    exit_on_signal()
    if missing := [name for name in _RUNTIME_PACKAGES if find_spec(name) is None]:
        _fail(f'serving needs {", ".join(missing)}: in the repository, pip install ".[runtime]"')
    from specrelease_cli.documents import UnreadableFile
    from specrelease_cli.triggers import read_triggers

    try:
        armed = read_triggers(triggers)
    except UnreadableFile as error:
        _fail(f"{triggers}: {error}")
    if depth and proposer == "none":
        _fail("--depth needs a --proposer")
    promise = {"promise": "Distribution"} if verifier is Verifier.REJECTION else {}
    bundle = _seal(
        {
            "target": {"model": _locate(target), "revision": revision},
            "proposer": _proposer(proposer) | ({"maxDepth": depth} if depth else {}),
            "verifier": {"algorithm": verifier.value, "auditPercent": audit_percent, **promise},
            "runtime": {
                "maxBatch": max_batch,
                "maxContext": max_context,
                "kvCacheTokens": kv_cache_tokens,
            },
            "controller": {"policy": {None: "adaptive", 0: "target_only"}.get(depth, "fixed_k")},
        }
    )

    from specrelease_runtime.server.config import Config
    from specrelease_runtime.server.front import FatalError, run

    names = (*(served_model_name or ()), target)
    try:
        limits = max_queue, max_body_bytes
        run(Config(bundle, host, port, None, names, api_key, *limits, armed, drill_token))
    except FatalError as error:
        _fail(str(error))


def _locate(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() or model.startswith((".", "~")) else model


def _proposer(name: str) -> dict[str, Any]:
    if name in ("none", "ngram"):
        return {"method": name}
    return {"method": "draft", "model": _locate(name)}


def _seal(document: dict[str, Any]) -> "Bundle":
    from pydantic import ValidationError

    from specrelease_api.bundle import Bundle
    from specrelease_runtime.sealing.seal import seal
    from specrelease_runtime.sealing.sources import SourceError

    try:
        result = seal(Bundle.model_validate(document))
    except ValidationError as error:
        _fail(*(f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()))
    except SourceError as error:
        _fail(str(error))
    return result.bundle or _fail(*(f"{it.reason}: {it.message}" for it in result.faults))


def _fail(*messages: str) -> NoReturn:
    for message in messages:
        typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
