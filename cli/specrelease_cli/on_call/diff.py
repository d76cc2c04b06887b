"""`diff`: the fields in which two bundles, and their templates, differ."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError
from rich.console import Group
from typer import BadParameter

from specrelease_api.bundle import Bundle
from specrelease_api.validation import Problem
from specrelease_api.wire import Json, Value, within, without_nulls
from specrelease_cli.documents import read_documents
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.snapshot import Snapshot, read_snapshot
from specrelease_cli.options import Format, parse_name, without_kind
from specrelease_cli.output import plain, print_documents, print_view
from specrelease_cli.place import Place
from specrelease_evidence.records import UnreadableData
from specrelease_operator.cluster import Kind


class Side(NamedTuple):
    label: str
    written: Json
    sealed: Json | None = None
    template: Json | None = None
    """None for a bundle alone, which says nothing of it."""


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
    if before.template is not None and after.template is not None:
        old |= _leaves(before.template, "template.", into_lists=True)
        new |= _leaves(after.template, "template.", into_lists=True)
    differing = (field for field in old | new if old.get(field) != new.get(field))
    return [Change(field=it, old=old.get(it), new=new.get(it)) for it in sorted(differing)]


def _filled(side: Side, bundle: Json | None) -> Json:
    try:
        return Bundle.model_validate(bundle).to_json()
    except ValidationError as error:
        problems = (Problem(("bundle", *it["loc"]), it["msg"]) for it in error.errors())
        raise CliError(*(f"{side.label}: {problem}" for problem in problems)) from None


def _leaves(node: Json, path: str = "", *, into_lists: bool = False) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        inner = _by_name(value) if into_lists else value
        if isinstance(inner, dict) and (inner or not into_lists):
            yield from _leaves(inner, f"{path}{key}.", into_lists=into_lists)
        else:
            yield path + key, inner


def _by_name(value: Any) -> Any:
    """A list of containers, variables or volumes, as a map."""
    if not isinstance(value, list) or not all(isinstance(it, dict) for it in value):
        return value
    named = {str(it.get("name")): {k: v for k, v in it.items() if k != "name"} for it in value}
    return named if len(named) == len(value) and all("name" in it for it in value) else value


def _side(place: Place, text: str) -> Side:
    """No release's name is `-`, or has a dot or a slash."""
    name, _, which = without_kind(text).partition("@")
    if text == "-" or {".", "/"} & set(name):
        return _from_file(text)
    snapshot = read_snapshot(place, parse_name(name), Kind.ControllerRevision)
    return _revision(snapshot, snapshot.revision_named(which) if which else None)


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


def _revision(snapshot: Snapshot, name: str | None) -> Side:
    """None is the one in `spec`."""
    spec = snapshot.stored["spec"]
    name = name or snapshot.in_spec
    label = f"{snapshot.name}@{name}"
    if written := snapshot.written_as(name):
        template = (spec if name == snapshot.in_spec else written).get("template", {})
        return Side(label, written["bundle"], snapshot.seals[name]["data"]["sealed"], template)
    if name != snapshot.in_spec:
        raise CliError(f"{label} was never sealed, so its bundle was not kept")
    return Side(label, spec["bundle"], template=spec.get("template", {}))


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
    spec = next((it for it in specs if isinstance(it, dict)), None)
    return Side(name, bundles[0], template=None if spec is None else within(spec, "template"))
