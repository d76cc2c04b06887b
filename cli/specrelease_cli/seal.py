"""`specrelease seal`: write a release with everything pinned, for Git."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrelease_cli.errors import CliError
from specrelease_cli.options import (
    Format,
    NameArgument,
)
from specrelease_cli.place import HERE, Place

if TYPE_CHECKING:
    from specrelease_api.bundle import Bundle
    from specrelease_api.receipts import Receipt
    from specrelease_operator.cluster import Namespace

_NOT_FOR_GIT = ("kubectl.kubernetes.io/", "specrelease.io/", "meta.helm.sh/")


def seal(
    name: NameArgument,
    hardware: Annotated[
        str | None, typer.Option(help="The hardware class, if it was certified on several.")
    ] = None,
    place: Place = HERE,
) -> None:
    """Print a certified release with its models, image and reports pinned, and its receipt.

    It prints only the fields that you set: no defaults, and no `replicas` that came through
    `scale`. The receipt is a ConfigMap beside it. Commit both, and apply them in any namespace or
    cluster.

    The pins are part of the release ID, so it goes through its stages. It is not certified again,
    and speculates only on the receipt's hardware class. A receipt that was altered, or measured for
    another bundle, is Rejected as `EvidenceRefused` before any pod starts. Digests are not
    signatures: whoever may edit the release can pin a receipt of their own making.
    """
    from specrelease_cli.connection import on_cluster
    from specrelease_cli.output import print_documents

    print_documents(Format.YAML, *on_cluster(place, lambda it: _documents(it, name, hardware)))


async def _documents(cluster: "Namespace", name: str, hardware: str | None) -> list[dict[str, Any]]:
    from specrelease_api.receipts import pin_receipt
    from specrelease_api.revisions import revision_in
    from specrelease_api.status import ReleaseStatus
    from specrelease_cli.written import written_spec
    from specrelease_operator.manifests.receipts import evidence_manifest
    from specrelease_operator.observe.lister import Lister
    from specrelease_operator.observe.objects import Reader

    if (objects := await Reader(cluster, name, Lister()).read()) is None:
        raise CliError(f"namespace {cluster.name} has no such release")
    release = objects.release
    known = ReleaseStatus.model_validate(release["status"]).revisions
    sealed = objects.seals().get(revision_in(release["spec"], known).name)
    receipt = _choose(sealed, objects.receipts(), hardware) if sealed else None
    if sealed is None or receipt is None:
        status = release["status"]
        raise CliError(f"it is not certified: {status.get('phase')}, {status.get('message')}")
    pinned = {
        "apiVersion": release["apiVersion"],
        "kind": release["kind"],
        "metadata": {"name": name} | _labels_and_annotations(release["metadata"]),
        "spec": written_spec(release, pin_receipt(sealed, receipt)),
    }
    return [evidence_manifest(name, receipt), pinned]


def _choose(
    sealed: "Bundle", receipts: "tuple[tuple[str, Receipt], ...]", hardware: str | None
) -> "Receipt | None":
    from specrelease_api.receipts import receipt_key
    from specrelease_operator.decide.receipts import passes

    key = receipt_key(sealed)
    passing = {it.hardware: it for under, it in receipts if under == key and passes(sealed, it)}
    if not passing or (hardware is None and len(passing) == 1):
        return next(iter(passing.values()), None)
    if hardware not in passing:
        raise CliError(f"it is certified on {', '.join(sorted(passing))}; give --hardware one")
    return passing[hardware]


def _labels_and_annotations(metadata: dict[str, Any]) -> dict[str, Any]:
    kept = {
        part: {k: v for k, v in metadata.get(part, {}).items() if not k.startswith(_NOT_FOR_GIT)}
        for part in ("labels", "annotations")
    }
    return {part: entries for part, entries in kept.items() if entries}
