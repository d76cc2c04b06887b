"""`logs`: what all of a release's pods have printed, with each line's pod."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

import typer

from specrelease_api.names import REVISION_LABEL
from specrelease_api.wire import Json
from specrelease_cli.connection import on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import printable
from specrelease_operator.cluster import Kind, Namespace, label

_NEW_POD_SECONDS = 2


def show(
    place: Place, name: str, form: Format | None, *, tail: int, follow: bool, previous: bool
) -> None:
    if follow and previous:
        raise typer.BadParameter("a container that has ended cannot be followed")
    query = {"follow": json.dumps(follow), "previous": json.dumps(previous)}
    query |= {"tailLines": str(tail)} if tail >= 0 else {}

    async def relay(cluster: Namespace, pod: Json, container: str) -> None:
        whose = {"pod": pod["metadata"]["name"], "container": container}
        async for line in cluster.log_of(whose["pod"], query | {"container": container}):
            if form is None:
                typer.echo(f"[{whose['pod']}/{container}] {printable(line)}")
            else:
                _print(form, _fields(line) | whose | {"revision": label(pod, REVISION_LABEL)})

    async def work(cluster: Namespace) -> None:
        snapshot = await Snapshot.read(cluster, name, Kind.Pod)
        if follow:
            await _follow(cluster, snapshot, relay)
        if not (found := list(_containers(snapshot, previous=previous))):
            what = "has restarted" if previous else "has started"
            raise CliError(f"no container of {name} {what}; see {snapshot.command('status')}")
        for pod, status in found:
            await relay(cluster, pod, status["name"])

    on_cluster(place, work)


async def _follow(
    cluster: Namespace, snapshot: Snapshot, relay: Callable[..., Coroutine[Any, Any, None]]
) -> None:
    followed = set()
    async with asyncio.TaskGroup() as relays:
        while True:  # A rollout brings new pods.
            for pod, status in _containers(snapshot, previous=False):
                start = pod["metadata"]["uid"], status["name"], status.get("restartCount")
                if start not in followed:
                    followed.add(start)
                    relays.create_task(relay(cluster, pod, status["name"]))
            await asyncio.sleep(_NEW_POD_SECONDS)
            snapshot = await snapshot.again(cluster) or snapshot


def _containers(snapshot: Snapshot, *, previous: bool) -> Iterator[tuple[Json, Json]]:
    """Those that have a log."""
    for pod in snapshot.parts[Kind.Pod]:
        for kind in ("initContainerStatuses", "containerStatuses"):
            for it in pod["status"].get(kind, ()):
                if it.get("lastState") or not (previous or "waiting" in it["state"]):
                    yield pod, it


def _fields(line: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict):
            return fields
    return {"message": line}


def _print(form: Format, line: Json) -> None:
    if form is Format.JSON:
        typer.echo(json.dumps(line))
    else:
        print_documents(form, line, in_stream=True)
