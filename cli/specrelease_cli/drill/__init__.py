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
    """Inject faults into a server that was started to allow it, and check the outcome."""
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
