"""`diff`: the fields in which two bundles differ."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError
from rich.console import Group
from typer import BadParameter

from specrelease_api.bundle import Bundle
from specrelease_api.validation import Problem
from specrelease_api.wire import Json, Value, without_nulls
from specrelease_cli.documents import read_documents
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.snapshot import Snapshot, read_snapshot
from specrelease_cli.options import Format, parse_name, without_kind
from specrelease_cli.output import plain, print_documents, print_view
from specrelease_cli.place import Place
from specrelease_evidence.records import UnreadableData
from specrelease_operator.cluster import Kind

_LEAST_PREFIX = 4


class Side(NamedTuple):
    label: str
    written: Json
    sealed: Json | None = None


class Change(Value):
    field: str
    old: Any = None
    new: Any = None


def show(place: Place, old: str, new: str | None, form: Format | None) -> None:
    try:
        before, after = (_side(place, old), _side(place, new)) if new else _latest(place, old)
        changes = compare(before, after)
    except CliError as error:
        raise CliError(*error.args, code=2) from None  # As with kubectl diff, 1 is a difference.
    if form:
        listed = [change.to_json() for change in changes]
        print_documents(form, {"old": before.label, "new": after.label, "changes": listed})
    elif changes:
        lines = [plain(f"--- {before.label}", "bold"), plain(f"+++ {after.label}", "bold")]
        for it in changes:
            for sign, value, colour in (("-", it.old, "red"), ("+", it.new, "green")):
                lines += [plain(f"{sign}{it.field}: {json.dumps(value)}", colour)] * (
                    value is not None
                )
        print_view(Group(*lines))
    if changes:
        raise CliError()


def compare(before: Side, after: Side) -> list[Change]:
    """With what sealing pinned if both have that, and always with defaults filled in."""
    both = before.sealed and after.sealed
    old, new = (
        dict(_leaves(_filled(it, it.sealed if both else it.written))) for it in (before, after)
    )
    differing = (field for field in old | new if old.get(field) != new.get(field))
    return [Change(field=it, old=old.get(it), new=new.get(it)) for it in sorted(differing)]


def _filled(side: Side, bundle: Json | None) -> Json:
    try:
        return Bundle.model_validate(bundle).to_json()
    except ValidationError as error:
        problems = (Problem(("bundle", *it["loc"]), it["msg"]) for it in error.errors())
        raise CliError(*(f"{side.label}: {problem}" for problem in problems)) from None


def _leaves(node: Json, path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        yield from (
            _leaves(value, f"{path}{key}.") if isinstance(value, dict) else [(path + key, value)]
        )


def _side(place: Place, text: str) -> Side:
    """No release's name is `-`, or has a dot or a slash."""
    name, _, which = without_kind(text).partition("@")
    if text == "-" or {".", "/"} & set(name):
        return _from_file(text)
    snapshot = read_snapshot(place, parse_name(name), Kind.ControllerRevision)
    return _revision(snapshot, _find(snapshot, which) if which else None)


def _latest(place: Place, name: str) -> tuple[Side, Side]:
    """From what serves to what is in `spec`, or else from the prior release to that."""
    if "@" in name:
        raise BadParameter("give a second bundle, or only a release's name")
    snapshot = read_snapshot(place, parse_name(name), Kind.ControllerRevision)
    status, in_spec = snapshot.status, snapshot.in_spec
    earlier = [it for it in (status.stable, status.prior) if it and it.revision != in_spec]
    if not earlier:
        raise CliError(f"{name} has no earlier revision that served; give two bundles")
    return _revision(snapshot, earlier[0].revision), _revision(snapshot, None)


def _find(snapshot: Snapshot, which: str) -> str:
    """By role, or by the start of its name or its release ID."""
    start, revisions = which.removeprefix("sha256:"), snapshot.status.revisions
    found = [it.name for it in revisions if which == snapshot.role_of(it.name)] or [
        it.name
        for it in revisions
        if len(start) >= _LEAST_PREFIX
        if it.name.startswith(start) or (it.release_id or "").startswith(f"sha256:{start}")
    ]
    if len(found) != 1:
        known = ", ".join(f"{it.name} ({snapshot.role_of(it.name)})" for it in revisions)
        raise CliError(f"{which} does not name one revision of {snapshot.name}, which has {known}")
    return found[0]


def _revision(snapshot: Snapshot, name: str | None) -> Side:
    """None is the one in `spec`."""
    in_spec = snapshot.stored["spec"]["bundle"]
    name = name or snapshot.in_spec
    label = f"{snapshot.name}@{name}"
    if seal := snapshot.seals.get(name):
        return Side(label, seal["data"]["bundle"], seal["data"]["sealed"])
    if name != snapshot.in_spec:
        raise CliError(f"{label} was never sealed, so its bundle was not kept")
    return Side(label, in_spec)


def _from_file(name: str) -> Side:
    """A release, or a bundle alone as a seal's ConfigMap has it."""
    try:
        documents = [it for it in without_nulls(read_documents(name)) if isinstance(it, dict)]
    except UnreadableData as error:
        raise CliError(f"{name}: {error}") from None
    specs = [it.get("spec") for it in documents if it.get("kind") == "SpeculativeRelease"]
    bundles = [it.get("bundle") for it in specs if isinstance(it, dict)]
    bundles += [it for it in documents if "target" in it]
    if len(bundles) != 1 or not isinstance(bundles[0], dict):
        raise CliError(f"{name}: it must hold exactly one release with a bundle, or one bundle")
    return Side(name, bundles[0])
