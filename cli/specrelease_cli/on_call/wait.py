"""`wait`: for a pipeline, until what it applied serves, or never will without a person."""

import typer

from specrelease_api.status import Phase
from specrelease_cli.connection import on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import printable
from specrelease_operator.cluster import Namespace


def wait(place: Place, name: str, form: Format | None, *, promoted: bool, seconds: float) -> None:
    async def follow(cluster: Namespace) -> tuple[Snapshot, str, str | None]:
        first = last = await Snapshot.read(cluster, name, flags=place.flags)
        shown = None
        async for last in first.follow(cluster, seconds):
            if last.standing != shown:
                typer.echo(f"{name}: {printable(shown := last.standing)}", err=form is not None)
            if ending := ending_of(first, last, promoted=promoted):
                return last, *ending
        return last, "TimedOut", f"timed out after {seconds:g} s: {last.standing}"

    last, result, why = on_cluster(place, follow)
    if form:
        problem = {"problem": why} if why else {}
        print_documents(form, last.in_brief | {"result": result} | problem)
    if why:
        raise CliError(why)
    typer.echo(f"{name}: {last.status.serving} serves", err=form is not None)


def ending_of(first: Snapshot, now: Snapshot, *, promoted: bool) -> tuple[str, str | None] | None:
    """The result and, unless it is a success, why. It reads what Helm, Flux and Argo CD read."""
    status = now.status
    if not now.is_same_revision(first):
        return "Superseded", f"revision {now.in_spec} has been applied in its place"
    if not now.is_observed:
        return None
    if stall := status.holds("Stalled"):
        return stall.reason, f"{stall.reason}: {stall.message}; see {now.command('why')}"
    if now.spec.replicas == 0:
        return "NoReplicas", "spec.replicas is 0, so nothing will serve"
    serves = status.holds("Ready") and not status.holds("Reconciling")
    return (
        ("Serving", None) if serves and (status.phase is Phase.PROMOTED or not promoted) else None
    )
