"""`specrelease drill`: inject faults into a server that allows it, and check what follows."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, BadParameter, Option

from specrelease_cli.errors import CliError

if TYPE_CHECKING:
    from specrelease_cli.drill.subjects import DrilledPod, Server


def drill(
    faults: Annotated[
        list[str] | None,
        Argument(
            help="Reason codes, or LateResult. Unset means all, but in a cluster not the "
            "correctness faults, which roll the release back.",
        ),
    ] = None,
    url: Annotated[str | None, Option(help="A standalone server.")] = None,
    release: Annotated[str | None, Option(help="A SpeculativeRelease, through kubectl.")] = None,
    namespace: Annotated[str | None, Option("--namespace", "-n", help="Its namespace.")] = None,
    pod: Annotated[str | None, Option(help="One of its pods. Unset means the first.")] = None,
    token: Annotated[
        str, Option(envvar="SPECRELEASE_DRILL_TOKEN", help="What the server was started with.")
    ] = "",
) -> None:
    """Inject faults into a server that was started to allow it, and check the outcome.

    The server needs `SPECRELEASE_DRILL_TOKEN`, and the drill the same token. Whoever has it can
    roll the release back. In a cluster, give the `runtime` container that variable in
    `spec.template`. The drill goes through kubectl and the API server's pod proxy, so it needs the
    right to `create` `pods/proxy`, and a network policy must let the API server reach port 8000. It
    takes a pod of the promoted revision, since it would spoil a canary's evidence.

    The faults are `LateResult` and the reason codes that a pod raises, but for `DrafterOverloaded`.
    A drill sends requests of its own at the bundle's greatest depth, and waits out the real dwell
    and back-off. It injects:

    - for correctness, a wrong cache length, a draft too many, a false verdict, or corrupt KV rows
      in the drill's own request;
    - for `ProposerFailed`, `VerificationFailed` and `ProposerNotLoaded`, an out-of-memory error;
    - for the two latency objectives, slow rounds, which other streams feel too, or an early arrival
      time;
    - for the other capacity and performance reasons, a false reading, since really exhausting or
      flooding a pod would hurt its clients;
    - for the other readiness reasons, a request marked uncertified, a proposer that reads nothing,
      no profile, or a foreign one;
    - for `LateResult`, a result from before its request last changed.

    A fault whose trigger is switched off is skipped. It checks that the fault is noticed, that no
    request of its own fails or changes, that no round has drafts while the pod is held down, that
    the decision is kept and the DisableEvent written, and that the pod comes back or the release is
    latched. It exits with 1 if a check fails, and with 2 if it could not run.

    Its events have `drill: true` and count like any other, so drilling `ProposerFailed` three times
    latches the release. A standalone server lifts a latch that only a drill set.
    """
    from specrelease_cli.drill.subjects import DrillError, Release, Server

    if (url is None) == (release is None) or (url and (namespace or pod)):
        raise BadParameter("give either --url, or --release with its --namespace and --pod")
    chosen = _choose(faults or [], in_cluster=release is not None)
    try:
        subject = (
            Release(release, namespace).pod(pod, token) if release else Server(url or "", token)
        )
        results = _run(subject, chosen)
    except DrillError as error:
        raise CliError(str(error), code=2) from None
    typer.echo(", ".join(f"{results.count(it)} {it}" for it in ("passed", "failed", "skipped")))
    raise typer.Exit(int("failed" in results))


def _choose(names: list[str], *, in_cluster: bool) -> list[str]:
    from specrelease_api.drill import FAULTS
    from specrelease_api.ladder import Trigger
    from specrelease_api.reasons import Reason

    known = {fault.lower(): fault for fault in FAULTS}
    if unknown := [name for name in names if name.lower() not in known]:
        raise BadParameter(f"{unknown[0]} is not one of {', '.join(FAULTS)}")
    fatal = {it for it in Reason if in_cluster and it.trigger is Trigger.CORRECTNESS}
    return [known[name.lower()] for name in names] or [it for it in FAULTS if it not in fatal]


def _run(subject: "Server | DrilledPod", faults: list[str]) -> list[str]:
    from specrelease_cli.drill.checks import check
    from specrelease_cli.drill.subjects import DrilledPod

    subject.ask()
    results, is_latched = [], False
    for fault in faults:
        typer.echo(fault)
        answer = None if is_latched else subject.ask(fault)
        outcome = answer.outcome if answer else None
        if answer is None or outcome is None or outcome.skipped:
            typer.echo(f"  skip  {outcome.skipped if outcome else 'the release is latched'}")
            results.append("skipped")
            continue
        results.append("passed")
        for holds, claim in check(subject, fault, answer):
            typer.echo(f"  {'ok  ' if holds else 'FAIL'}  {claim}")
            results[-1] = results[-1] if holds else "failed"
        is_latched = isinstance(subject, DrilledPod) and bool(
            outcome.disable and outcome.disable.latches
        )
    return results
