"""`specrelease serve`: the runtime with no cluster."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from specrelease_cli import bundles, extras, remote
from specrelease_cli.bundles import VerifierChoice
from specrelease_cli.errors import fail
from specrelease_cli.profile import read_profile_file


def serve(
    target: bundles.TargetOption,
    proposer: Annotated[
        str, Option(help="none, ngram, a draft model with the same tokenizer, or an EAGLE-3 head.")
    ] = "none",
    depth: Annotated[
        int | None,
        Option(min=0, help="Fix K, the draft tokens in a round, at most 16. Unset, it adapts."),
    ] = None,
    schedule: Annotated[
        str | None,
        Option(metavar="BATCH:K,...", help="Take K from the batch size, such as 2:5,8:2."),
    ] = None,
    max_depth: bundles.MaxDepthOption = None,
    profile: Annotated[
        Path | None,
        Option(help="From `specrelease profile`. Unset, a short one is measured at the start."),
    ] = None,
    min_confidence: bundles.MinConfidenceOption = None,
    quantize_draft: bundles.QuantizeDraftOption = False,
    drafter: remote.DrafterOption = None,
    as_drafter: remote.AsDrafterOption = False,
    drafter_key: remote.KeyOption = None,
    drafter_deadline: remote.DeadlineOption = None,
    coordination: remote.CoordinationOption = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    revision: bundles.RevisionOption = None,
    verifier: bundles.VerifierOption = VerifierChoice.COUPLED,
    served_model_name: Annotated[
        list[str] | None, Option(help="Another name that requests may give. Repeatable.")
    ] = None,
    max_batch: bundles.MaxBatchOption = None,
    max_context: bundles.MaxContextOption = None,
    kv_cache_tokens: bundles.KvCacheTokensOption = None,
    audit_percent: Annotated[
        float, Option(help="The percentage of speculative requests that are scored again.")
    ] = 1.0,
    max_queue: Annotated[
        int,
        Option(min=0, envvar="SPECRELEASE_MAX_QUEUE", help="Choices that may wait for the batch."),
    ] = 256,
    max_body_bytes: Annotated[
        int, Option(min=1, envvar="SPECRELEASE_MAX_BODY_BYTES", help="The largest request body.")
    ] = 4 << 20,
    api_key: Annotated[
        list[str] | None,
        Option(help="Require this bearer token, or SPECRELEASE_API_KEY's. Repeatable."),
    ] = None,
    api_key_file: Annotated[
        Path | None,
        Option(envvar="SPECRELEASE_API_KEY_FILE", help="More keys, one a line. It is reread."),
    ] = None,
    allow_priority: Annotated[
        bool,
        Option(envvar="SPECRELEASE_ALLOW_PRIORITY", help="Let a negative priority go first."),
    ] = False,
    prefix_cache: Annotated[
        bool, Option(envvar="SPECRELEASE_PREFIX_CACHE", help="Let requests share prefixes.")
    ] = True,
    access_log: Annotated[
        bool, Option(envvar="SPECRELEASE_ACCESS_LOG", help="Log each request, with no text.")
    ] = False,
    triggers: Annotated[
        str | None, Option(help="A YAML file with a release, or with its spec.triggers alone.")
    ] = None,
    drill_token: Annotated[
        str | None,
        Option(envvar="SPECRELEASE_DRILL_TOKEN", help="Let whoever has it inject faults."),
    ] = None,
) -> None:
    """Serve a model over the OpenAI API on the built-in engine, with no cluster.

    A release's pod takes these settings from its bundle, and from variables in `template`: those
    for keys, priority, the prefix cache, the access log, the queue, the body and drills.

    For a remote drafter, start two processes with the same flags and `SPECRELEASE_DRAFTER_KEY`,
    since they must seal the same bundle. Give both `--drafter HOST:PORT`, and the drafter also
    `--as-drafter` and a `--port` of its own. On one machine, share the cores out with
    `SPECRELEASE_THREADS`. A target that reaches no drafter within 10 seconds of loading exits, and
    says why.
    """
    from specrelease_pod.exiting import exit_on_signal

    exit_on_signal()
    extras.require("runtime", "serving")
    from specrelease_cli.triggers import read_triggers
    from specrelease_evidence.records import UnreadableData

    try:
        armed = read_triggers(triggers)
    except UnreadableData as error:
        fail(f"{triggers}: {error}")
    for flag, value in (("--depth", depth), ("--schedule", schedule), ("--profile", profile)):
        if value and proposer == "none":
            fail(f"{flag} needs a --proposer")
    controller, max_depth = _controller(depth, schedule, max_depth)
    measured = read_profile_file(profile) if profile else None
    drafters = remote.drafters_of(drafter, drafter_key)
    proposing = bundles.proposer_of(proposer, max_depth, min_confidence, quantize_draft)
    proposing |= remote.placement_of(bool(drafters), as_drafter, coordination, drafter_deadline)
    bundle = bundles.sealed(
        {
            "target": bundles.target_of(target, revision),
            "proposer": proposing,
            "verifier": bundles.verifier_of(verifier) | {"auditPercent": audit_percent},
            "runtime": bundles.runtime_of(max_batch, max_context, kv_cache_tokens),
            "controller": controller,
        }
    )

    from specrelease_pod.serving.config import API_KEY_VARIABLE, Config
    from specrelease_pod.serving.listening import FatalError

    if as_drafter:
        from specrelease_runtime.remote.drafter import run
    else:
        from specrelease_runtime.server.front import run

    config = Config(
        bundle,
        host,
        port,
        served_names=(*(served_model_name or ()), target),
        # Typer would split the variable at spaces, which a key may have.
        api_key="\n".join(api_key) if api_key else os.environ.get(API_KEY_VARIABLE) or None,
        api_key_file=api_key_file,
        allow_priority=allow_priority,
        prefix_cache=prefix_cache,
        access_log=access_log,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        triggers=armed,
        drill_token=drill_token,
        profile=measured,
        drafters=drafters,
    )
    try:
        run(config)
    except FatalError as error:
        fail(str(error))


def _controller(
    depth: int | None, schedule: str | None, max_depth: int | None
) -> tuple[dict[str, Any], int | None]:
    """The bundle's `controller`, and the `maxDepth` that goes with it."""
    if depth is not None:
        if schedule is not None or max_depth is not None:
            fail("--depth fixes K, so it takes no --schedule or --max-depth")
        return {"policy": "fixed_k" if depth else "target_only"}, depth or None
    if schedule is None:
        return {"policy": "adaptive"}, max_depth
    steps = bundles.schedule_of(schedule)
    deepest = max(1, *(step["depth"] for step in steps)) if max_depth is None else max_depth
    return {"policy": "batch_schedule", "schedule": steps}, deepest
