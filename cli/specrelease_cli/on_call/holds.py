"""`stop`, `start`, `freeze` and `thaw`: make or lift a Hold, and hear it from every release."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import typer
from pydantic import ValidationError

from specrelease_api.holds import Hold, HoldSpec, HoldType, Signature
from specrelease_api.ladder import Rung, highest
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json
from specrelease_cli.connection import on_cluster, own_name
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.snapshot import ANSWER_SECONDS, Snapshot, is_passing, snapshots_in
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import printable
from specrelease_operator.cluster import CALL_ERRORS, Kind, Namespace

_POLL_SECONDS = 0.3
_TELL_SECONDS = 10
_NAMED = 5
_SAMPLED = 20


class Reach(NamedTuple):
    """One release, or else the namespace or the cluster."""

    release: str | None
    is_cluster: bool

    @property
    def kind(self) -> Kind:
        return Kind.ClusterHold if self.is_cluster else Kind.Hold

    def within(self, cluster: Namespace) -> Namespace:
        return cluster.beside(Namespace.EVERY) if self.is_cluster else cluster

    async def releases(self, cluster: Namespace) -> list[Snapshot]:
        """A hold outlives its release, and can then still be lifted."""
        return [it for it in await snapshots_in(cluster) if self.release in (None, it.name)]


def impose(place: Place, reach: Reach, asked: Json, form: Format | None, seconds: float) -> None:
    try:
        spec = HoldSpec.model_validate(asked | {"release": reach.release})
    except ValidationError as error:
        raise typer.BadParameter(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if spec.ends and spec.ends <= datetime.now(UTC):
        raise typer.BadParameter("--until is in the past")

    async def work(cluster: Namespace) -> None:
        cluster = reach.within(cluster)
        if reach.release:  # A slip of the hand must not pass for a stop.
            await Snapshot.read(cluster, reach.release)
        name = "-".join(filter(None, (spec.type.lower(), reach.release, secrets.token_hex(3))))
        signed = spec.replace(by=await own_name(cluster)).to_json()
        await cluster.create(stored := reach.kind.manifest({"name": name}, spec=signed))
        hold = Hold.of(stored)
        _say(f"{hold.name} is stored", form)
        if not hold.is_in_force(datetime.now(UTC)):
            return _conclude([hold], [], f"it starts at {hold.starts}", form)
        releases = await _hear(cluster, reach, lambda it: _progress_under(hold, it), seconds)
        done = "stopped" if hold.type is HoldType.STOP else "frozen"
        return _conclude([hold], releases, f"{_counted(releases)} {done}", form)

    on_cluster(place, work)


def lift(
    place: Place,
    reach: Reach,
    type_: HoldType,
    reason: str | None,
    form: Format | None,
    seconds: float,
) -> None:
    """Only those of this very reach, so that what was held before stays held."""

    async def work(cluster: Namespace) -> None:
        cluster = reach.within(cluster)
        items = [reach.kind.manifest(**it) async for it in cluster.each(reach.kind)]
        ours = [it for it in items if _is_of(Hold.of(it), type_, reach)]
        if not ours:
            others = _still_held(await reach.releases(cluster), type_)
            raise CliError(f"nothing changes: there is no {type_} of exactly this reach{others}")
        lifted = {"lifted": Signature(by=await own_name(cluster), reason=reason).to_json()}
        for item in ours:
            if "lifted" not in item["spec"]:
                await cluster.merge(reach.kind, item["metadata"]["name"], {"spec": lifted})
        holds = [Hold.of(it) for it in ours]
        names = {it.name for it in holds}

        def progress(status: ReleaseStatus) -> bool | None:
            return None if any(it.name in names for it in status.held_by) else True

        releases = await _hear(cluster, reach, progress, seconds)
        for item in ours:  # Not before every release has logged who lifted it.
            await cluster.delete(item)
        words = f"{', '.join(sorted(names))} is lifted from {_counted(releases)}"
        _conclude(holds, releases, words + _still_held(releases, type_), form)

    on_cluster(place, work)


def _is_of(hold: Hold, type_: HoldType, reach: Reach) -> bool:
    """A window that has yet to open stays."""
    has_begun = hold.starts is None or hold.starts <= datetime.now(UTC)
    return (hold.type, hold.release) == (type_, reach.release) and has_begun


def _progress_under(hold: Hold, status: ReleaseStatus) -> bool | None:
    """None until the operator has taken it, and then whether the pods have confirmed it."""
    if all(it.name != hold.name for it in status.held_by):
        return None
    rungs = [it.reached for it in status.ledger.descents.values()]
    rungs += [it.state for it in status.revisions if it.state]
    return not hold.rung.is_below(highest(Rung.UNLOADED, *rungs))


async def _hear(
    cluster: Namespace,
    reach: Reach,
    progress: Callable[[ReleaseStatus], bool | None],
    seconds: float,
) -> list[Snapshot]:
    began, left = time.monotonic(), "the API server does not answer"
    told = began
    while (asked := time.monotonic()) < began + seconds:
        try:
            releases = await reach.releases(cluster)
        except CALL_ERRORS as error:
            if not is_passing(error):
                raise
        else:
            answers = [progress(it.status) for it in releases]
            if all(answers):
                return releases
            if set(answers) == {None} and asked > began + ANSWER_SECONDS:
                raise CliError("the operator has not answered; it acts on this once it runs")
            late = [it for it, answer in zip(releases, answers, strict=True) if not answer]
            left = f"{_counted(late)} yet to confirm: {_named(late)}"
            if asked > told + _TELL_SECONDS:
                told = asked
                typer.echo(left, err=True)
            if len(releases) > _SAMPLED:
                until = min(began + seconds, time.monotonic() + _TELL_SECONDS)
                await _await_some(cluster, late, progress, until)
        await asyncio.sleep(_POLL_SECONDS)
    raise CliError(f"timed out after {seconds:g} s, and it goes on: {left}")


async def _await_some(
    cluster: Namespace,
    late: list[Snapshot],
    progress: Callable[[ReleaseStatus], bool | None],
    until: float,
) -> None:
    """A list of many releases takes from the operator's own share of the server."""
    with suppress(CliError, *CALL_ERRORS):  # The next list tells of what has gone or failed.
        for it in random.sample(late, min(len(late), _SAMPLED)):
            place = cluster.beside(it.namespace)
            while not progress((await Snapshot.read(place, it.name)).status):
                if time.monotonic() > until:
                    return
                await asyncio.sleep(_POLL_SECONDS)


def _still_held(releases: list[Snapshot], type_: HoldType) -> str:
    held = [it for it in releases if any(hold.type is type_ for hold in it.status.held_by)]
    names = sorted({h.name for it in held for h in it.status.held_by if h.type is type_})
    return f"; {', '.join(names[:_NAMED])} still holds {_named(held)}" if held else ""


def _counted(releases: list[Snapshot]) -> str:
    return f"{len(releases)} release{'s' * (len(releases) != 1)}"


def _named(releases: list[Snapshot]) -> str:
    names = ", ".join(f"{it.namespace}/{it.name}" for it in releases[:_NAMED])
    return names + f" and {len(releases) - _NAMED} more" * (len(releases) > _NAMED)


def _say(line: str, form: Format | None) -> None:
    typer.echo(printable(line), err=form is not None)


def _conclude(holds: list[Hold], releases: list[Snapshot], words: str, form: Format | None) -> None:
    _say(words, form)
    if form:
        brief = [it.in_brief for it in releases]
        print_documents(form, {"holds": [it.to_json() for it in holds], "releases": brief})
