"""`specrelease validate`: check releases before they are applied."""

from typing import Annotated, Any

import typer

from specrelease_cli.place import HERE, Place
from specrelease_cli.text import printable


def validate(
    files: Annotated[list[str], typer.Argument(help="YAML or JSON files; - is standard input.")],
    models: Annotated[
        bool, typer.Option("--models", help="Also fetch the models' metadata and check it.")
    ] = False,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Also try all that it would make, as a dry run.")
    ] = False,
    place: Place = HERE,
) -> None:
    """Report every fault in each release, by field path. Exits with 1 if there is any.

    Without flags it checks fields and rules, offline. A file may have up to 1 MiB, and other kinds
    of document beside the release. In `template` and `drafter.template` it checks field names,
    types and quantities, such as `memory: 2GB`.

    `--cluster` sends the release, every object that it would make, and one pod of each kind to the
    API server as a dry run. Nothing is stored. A refusal comes with the cluster's words and the
    setting to change. It also checks the HTTPRoute or InferencePool, that all of the release's pods
    and objects fit each ResourceQuota together, and that no disruption budget of yours selects the
    pods beside the release's own.

    That runs with your rights, and only warns of what you may not create, or of a quota that is in
    use for now or has no room for a canary. It cannot tell whether a node has room or an image can
    be pulled.
    """
    sound = [_validate_file(name, models, place if cluster else None) for name in files]
    raise typer.Exit(0 if all(sound) else 1)


def _validate_file(name: str, models: bool, place: Place | None) -> bool:
    from specrelease_api.validation import validate
    from specrelease_cli.documents import read_documents
    from specrelease_evidence.records import UnreadableData

    try:
        releases = [document for document in read_documents(name) if _is_ours(document)]
        if not releases:
            raise UnreadableData("it holds no SpeculativeRelease")
    except UnreadableData as error:
        typer.echo(printable(f"{name}: {error}"), err=True)
        return False

    sound = True
    for number, release in enumerate(releases, start=1):
        label = name if len(releases) == 1 else f"{name} (release {number})"
        problems = validate(release, warnings=True)
        for warning in (it for it in problems if it.only_warns):
            typer.echo(printable(f"{label}: warning: {warning}"), err=True)
        faults = [str(it) for it in problems if not it.only_warns]
        if models and not faults:
            faults = _model_faults(release["spec"]["bundle"])
        if place and not faults:
            faults = _cluster_faults(release, label, place)
        for fault in faults:
            typer.echo(printable(f"{label}: {fault}"), err=True)
        if not faults:
            typer.echo(printable(f"{label}: {release['metadata']['name']} is valid"))
        sound = sound and not faults
    return sound


def _cluster_faults(release: Any, label: str, place: Place) -> list[str]:
    from specrelease_cli.connection import on_cluster
    from specrelease_cli.dry_run import dry_run

    place = place._replace(namespace=place.namespace or release["metadata"].get("namespace"))
    remarks = on_cluster(place, lambda cluster: dry_run(cluster, release))
    for warning in (it.text for it in remarks if it.only_warns):
        typer.echo(printable(f"{label}: warning: {warning}"), err=True)
    return [it.text for it in remarks if not it.only_warns]


def _is_ours(document: Any) -> bool:
    """By either half of its type, so that a typo in the other half is reported."""
    if not isinstance(document, dict) or document.get("kind") == "DisableEvent":
        return False
    group = str(document.get("apiVersion")).partition("/")[0]
    return group == "specrelease.io" or document.get("kind") == "SpeculativeRelease"


def _model_faults(bundle: Any) -> list[str]:
    from specrelease_api.bundle import Bundle
    from specrelease_api.wire import without_nulls

    try:
        from specrelease_pod.sealing.seal import seal
        from specrelease_pod.sealing.sources import SourceError
        from specrelease_runtime.kernels.build import kernel_build
    except ImportError:
        return ['--models needs the runtime: pip install ".[runtime]"']
    try:
        faults = seal(Bundle.model_validate(without_nulls(bundle)), kernel_build()).faults
    except SourceError as error:
        return [f"spec.bundle: {error}"]
    return [f"spec.bundle.{fault.field}: {fault.message}" for fault in faults]
