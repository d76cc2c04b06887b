"""`latches` and `forget`: what is held down under a release's name, whether or not it exists."""

import typer

from specrelease_api.bundle import abbreviate
from specrelease_api.names import FORGET, RELEASE_LABEL
from specrelease_api.revisions import latches_named
from specrelease_api.status import Latch
from specrelease_api.wire import Json
from specrelease_cli.connection import on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call import steering
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents, print_view, table
from specrelease_cli.place import Place
from specrelease_cli.text import moment
from specrelease_operator.cluster import Kind, Namespace

_FORGET_SECONDS = 60


def show(place: Place, name: str, form: Format | None) -> None:
    latches = [latch for latch, _ in on_cluster(place, lambda it: _stored(it, name))]
    if form:
        print_documents(form, {"latches": [latch.to_json() for latch in latches]})
    elif latches:
        headings = "Revision", "Release ID", "State", "Since", "Reason", "Message"
        print_view(table(headings, map(_row, latches)))
    else:
        typer.echo(f"{name}: nothing is latched")


def forget(place: Place, name: str, which: str, reason: str | None, form: Format | None) -> None:
    async def without_an_operator(cluster: Namespace) -> bool:
        """The operator of a release that exists would put the object back."""
        if await cluster.get(Kind.SpeculativeRelease, name):
            return False
        stored = await _stored(cluster, name)
        if not (named := latches_named(which, (latch for latch, _ in stored))):
            known = ", ".join(latch.revision for latch, _ in stored) or "none"
            raise CliError(f"{which} does not name one latch of {name}, which has {known}")
        for item in (item for latch, item in stored if latch in named):
            await cluster.delete(item)
        answer = f"the latch on revision {named[0].revision} is forgotten"
        typer.echo(f"{name}: {answer}", err=form is not None)
        if form:
            print_documents(form, {"namespace": cluster.name, "name": name, "answer": answer})
        return True

    if not on_cluster(place, without_an_operator):
        order = steering.Naming(FORGET, which.removeprefix("sha256:")[:64])
        steering.send(place, name, order, form, reason=reason, wait=False, seconds=_FORGET_SECONDS)


async def _stored(cluster: Namespace, name: str) -> list[tuple[Latch, Json]]:
    items, _ = await cluster.find(Kind.Latch, f"{RELEASE_LABEL}={name}")
    stored = ((Latch.model_validate(item["spec"]), item) for item in items)
    return sorted(stored, key=lambda it: it[0].time)


def _row(latch: Latch) -> tuple[object, ...]:
    identity, cause = latch.release_id and abbreviate(latch.release_id), latch.cause
    message = cause.message + " (under this template only)" * bool(latch.only_template)
    return latch.revision, identity, latch.rung, moment(latch.time), cause.reason_code, message
