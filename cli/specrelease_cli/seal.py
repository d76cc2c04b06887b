"""`specrelease seal`: write a release with everything pinned, for Git."""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from specrelease_api.bundle import Bundle
    from specrelease_api.receipts import Receipt

_NOT_FOR_GIT = ("kubectl.kubernetes.io/", "specrelease.io/", "meta.helm.sh/")


class _CannotSeal(Exception):
    pass


def seal(
    name: Annotated[str, typer.Argument(help="A release in the cluster that has been certified.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The release's namespace.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context.")] = None,
    hardware: Annotated[
        str | None, typer.Option(help="The hardware class, if it was certified on several.")
    ] = None,
) -> None:
    """Print the release with its models, image, profile and reports pinned, and its receipt."""
    import yaml

    from specrelease_cli.connection import ClusterError

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    try:
        documents = asyncio.run(_documents(name, namespace, context, hardware))
    except (ClusterError, _CannotSeal) as error:
        typer.echo(f"cannot seal {name}: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(yaml.dump_all(documents, Dumper=Dumper, sort_keys=False), nl=False)


async def _documents(
    name: str, namespace: str | None, context: str | None, hardware: str | None
) -> list[dict[str, Any]]:
    import re

    from specrelease_api.bundle import revision_name
    from specrelease_api.receipts import pin_receipt
    from specrelease_api.wire import DNS_LABEL
    from specrelease_cli.connection import connect
    from specrelease_operator.objects import Reader
    from specrelease_operator.receipts import evidence_manifest

    if not re.fullmatch(DNS_LABEL, name):
        raise _CannotSeal("give the name of a release in the cluster; apply a file first")
    async with connect(namespace, context) as cluster:
        if (objects := await Reader(cluster, name, asyncio.Semaphore(8)).read()) is None:
            raise _CannotSeal(f"namespace {cluster.name} has no such release")
    release = objects.release
    sealed = objects.seals().get(revision_name(release["spec"]["bundle"]))
    receipt = _choose(sealed, objects.receipts(), hardware) if sealed else None
    if sealed is None or receipt is None:
        status = release["status"]
        raise _CannotSeal(f"it is not certified: {status.get('phase')}, {status.get('message')}")
    pinned = {
        "apiVersion": release["apiVersion"],
        "kind": release["kind"],
        "metadata": {"name": name} | _labels_and_annotations(release["metadata"]),
        "spec": release["spec"] | {"bundle": pin_receipt(sealed, receipt).to_json()},
    }
    return [evidence_manifest(name, receipt), pinned]


def _choose(
    sealed: "Bundle", receipts: "tuple[tuple[str, Receipt], ...]", hardware: str | None
) -> "Receipt | None":
    from specrelease_api.receipts import receipt_key
    from specrelease_operator.decide.certification import passes

    key = receipt_key(sealed)
    passing = {it.hardware: it for under, it in receipts if under == key and passes(sealed, it)}
    if not passing or (hardware is None and len(passing) == 1):
        return next(iter(passing.values()), None)
    if hardware not in passing:
        raise _CannotSeal(f"it is certified on {', '.join(sorted(passing))}; give --hardware one")
    return passing[hardware]


def _labels_and_annotations(metadata: dict[str, Any]) -> dict[str, Any]:
    kept = {
        part: {k: v for k, v in metadata.get(part, {}).items() if not k.startswith(_NOT_FOR_GIT)}
        for part in ("labels", "annotations")
    }
    return {part: entries for part, entries in kept.items() if entries}
