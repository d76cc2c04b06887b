"""`list`: every release, with what serves and what holds it."""

import typer

from specrelease_cli.connection import on_cluster
from specrelease_cli.on_call.snapshot import Snapshot, snapshots_in
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents, print_view, table, toned
from specrelease_cli.place import Place
from specrelease_operator.cluster import Namespace

_HEADINGS = "Namespace", "Name", "Phase", "State", "Serving", "Saved", "Held by"


def show(place: Place, form: Format | None, *, everywhere: bool) -> None:
    releases = on_cluster(
        place, lambda it: snapshots_in(it.beside(Namespace.EVERY) if everywhere else it)
    )
    if form:
        print_documents(form, {"releases": [it.in_brief for it in releases]})
    elif releases:
        first = 0 if everywhere else 1
        print_view(table(_HEADINGS[first:], (_row(it)[first:] for it in releases)))
    else:
        typer.echo("no releases", err=True)


def _row(it: Snapshot) -> tuple[object, ...]:
    status = it.status
    holds = ", ".join(hold.name for hold in status.held_by) or None
    standing = toned(status.phase), status.state, status.serving, status.saved
    return it.namespace, it.name, *standing, holds
