"""Reads the triggers of a standalone server."""

from pydantic import ValidationError

from specrelease_api.triggers import Triggers
from specrelease_api.validation import Problem
from specrelease_api.wire import without_nulls
from specrelease_cli.documents import read_documents
from specrelease_evidence.records import UnreadableData


def read_triggers(name: str | None) -> Triggers:
    """From a file with a SpeculativeRelease, or with only what its `spec.triggers` would hold."""
    documents = without_nulls(read_documents(name)) if name else []
    releases = [
        it for it in documents if isinstance(it, dict) and it.get("kind") == "SpeculativeRelease"
    ]
    if len(releases or documents) > 1:
        raise UnreadableData("it holds more than one set of triggers")
    written: object = next(iter(documents), {})
    if releases and isinstance(written := releases[0].get("spec"), dict):
        written = written.get("triggers", {})
    if not isinstance(written, dict):
        raise UnreadableData("a mapping is required")
    try:
        return Triggers.model_validate(written)
    except ValidationError as error:
        problems = (Problem(("triggers", *it["loc"]), it["msg"]) for it in error.errors())
        raise UnreadableData("; ".join(map(str, problems))) from None
