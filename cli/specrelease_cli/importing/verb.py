"""`specrelease import`: write the release that serves what a Deployment does."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from specrelease_cli.errors import CliError
from specrelease_cli.options import Format
from specrelease_cli.place import HERE, Place
from specrelease_cli.text import printable

if TYPE_CHECKING:
    from specrelease_operator.cluster import Namespace

_IN_CLUSTER = re.compile(
    r"(?:(deploy(?:ments?(?:\.apps)?)?)|lws|leaderworkersets?)/([a-z0-9][a-z0-9.-]*)"
)


def import_(
    source: Annotated[
        str, Argument(help="A file, - for standard input, deployment/NAME or lws/NAME.")
    ],
    name: Annotated[str | None, Option(help="The release's name. Unset, the workload's.")] = None,
    workload: Annotated[str | None, Option(help="Which one, if the file has several.")] = None,
    engine: Annotated[
        str | None, Option(help="vllm, sglang or llama.cpp, behind a wrapper that hides it.")
    ] = None,
    model_version: Annotated[
        str | None, Option(help="Your version or digest of a model in a bucket.")
    ] = None,
    allow_loss: Annotated[
        bool, Option("--allow-loss", help="Print it without what cannot be carried over.")
    ] = False,
    output: Annotated[Format, Option("--output", "-o", help="How to print it.")] = Format.YAML,
    place: Place = HERE,
) -> None:
    """Print the release that serves what a Deployment and its Service do. It changes nothing."""
    from specrelease_api.validation import validate
    from specrelease_cli.importing.engines import READERS
    from specrelease_cli.importing.release import Choices, release_of
    from specrelease_cli.importing.remarks import Remarks
    from specrelease_cli.output import print_documents

    if engine not in (None, *READERS):
        raise CliError(f"--engine takes {', '.join(READERS)}")
    remarks, choices = Remarks(), Choices(name, workload, engine, model_version)
    release = release_of(_read(source, place), choices, remarks)
    if place.namespace:
        release["metadata"]["namespace"] = place.namespace
    problems = validate(release, warnings=True)
    errors = [f"the release would be refused: {it}" for it in problems if not it.only_warns]
    losses = [f"cannot carry over {it}" for it in remarks.losses]
    if errors or (losses and not allow_loss):
        advice = [] if errors else ["change the source, or give --allow-loss and edit the release"]
        raise CliError(*losses, *errors, *advice)
    for label, lines in (("warning", [*losses, *problems]), ("note", remarks.notes)):
        for line in lines:
            echo(printable(f"{label}: {line}"), err=True)
    print_documents(output, release)


def _read(source: str, place: Place) -> list[Any]:
    from specrelease_cli.documents import read_documents
    from specrelease_evidence.records import UnreadableData

    found = _IN_CLUSTER.fullmatch(source)
    if found and not (source.endswith((".yaml", ".yml", ".json")) or Path(source).is_file()):
        from specrelease_cli.connection import on_cluster

        return on_cluster(
            place,
            lambda cluster: _in_cluster(
                cluster, "Deployment" if found[1] else "LeaderWorkerSet", found[2]
            ),
        )
    try:
        return read_documents(source)
    except UnreadableData as error:
        raise CliError(f"{source}: {error}") from None


async def _in_cluster(cluster: "Namespace", workload: str, name: str) -> list[Any]:
    from specrelease_operator.cluster import Kind

    if (deployment := await cluster.get(Kind[workload], name)) is None:
        raise CliError(f"namespace {cluster.name} has no {workload} {name}")
    kinds = Kind.Service, Kind.NetworkPolicy, Kind.PodDisruptionBudget
    around = [it | {"kind": kind.name} for kind in kinds async for it in cluster.each(kind)]
    return [deployment, *around]
