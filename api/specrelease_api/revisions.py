"""Which revision a spec is, and where revisions stand among each other."""

from collections.abc import Collection, Iterable

from specrelease_api.bundle import Bundle, Method, abbreviate, digest_of, revision_name
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.status import Latch, Revision
from specrelease_api.wire import Json

_HARMLESS_POD_FIELDS = (
    "imagePullSecrets",
    "priorityClassName",
    "tolerations",
    "topologySpreadConstraints",
)
_LEAST_PREFIX = 4


def revision_in(spec: Json, known: Collection[Revision]) -> Revision:
    """The name and digests alone. A known revision keeps its name, which its pods are labelled by.

    A sealed one with no digests was stored before templates were kept, and runs the spec's.
    """
    bundle, pod = revision_name(spec["bundle"]), spec.get("template", {}).get("spec", {})
    serving = {key: it for key, it in pod.items() if key not in _HARMLESS_POD_FIELDS}
    template = abbreviate(digest_of(serving)) if serving else None
    name = next((it.name for it in known if (it.bundle, it.template) == (bundle, template)), None)
    if name is None:
        namesakes = [it for it in known if it.name == bundle and (it.bundle or it.release_id)]
        is_plain = all(it.bundle is None for it in namesakes) if namesakes else template is None
        name = bundle if is_plain else abbreviate(digest_of([bundle, template]))
    return Revision(name=name, bundle=bundle, template=template)


def latch_on(revision: Revision, latches: Iterable[Latch]) -> Latch | None:
    """The lowest that holds it, and of those the one on its own release ID."""
    held = [latch for latch in latches if latch.holds(revision)]
    if len(held) < 2:
        return held[0] if held else None
    return max(held, key=lambda it: (LADDER.index(it.rung), it.release_id == revision.release_id))


def is_withdrawn(revision: Revision, latches: Iterable[Latch]) -> bool:
    return any(it.rung is Rung.PRIOR_RELEASE and it.holds(revision) for it in latches)


def line_of(revisions: Iterable[Revision], latches: Collection[Latch]) -> list[Revision]:
    """The revisions that took over the Service and may still serve, latest first."""
    standing = [it for it in revisions if it.succession and not is_withdrawn(it, latches)]
    return sorted(standing, key=lambda revision: -(revision.succession or 0))


def latches_named(text: str, latches: Iterable[Latch]) -> list[Latch]:
    """By the start of a revision or a release ID. None, unless all that match are one bundle's."""
    start = text.strip().lower().removeprefix("sha256:")
    found = [
        it
        for it in latches
        if it.revision.startswith(start) or (it.release_id or "").startswith(f"sha256:{start}")
    ]
    is_one = len({it.revision for it in found}) == 1 or len({it.release_id for it in found}) == 1
    return found if is_one and len(start) >= _LEAST_PREFIX else []


def revisions_named(text: str, revisions: Iterable[Revision]) -> list[Revision]:
    """By the start of a name or a release ID."""
    start = text.strip().lower().removeprefix("sha256:")
    return [
        it
        for it in revisions
        if len(start) >= _LEAST_PREFIX
        if it.name.startswith(start) or (it.release_id or "").startswith(f"sha256:{start}")
    ]


def describe(bundle: Bundle) -> str:
    proposer, engine = bundle.proposer, bundle.runtime.engine
    drafts = f"{proposer.model or proposer.method}, {bundle.controller.policy}"
    drafts = f"{drafts} up to K={proposer.max_depth}" if proposer.method is not Method.NONE else ""
    return f"{bundle.target.model} with {drafts or 'no proposer'}" + (
        f", on {engine}" * bundle.runtime.is_stock
    )
