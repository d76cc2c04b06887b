"""Every fault in a release that can be found without a cluster, each with its field path."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from specrelease_api.checks import PLACEHOLDERS, Prometheus
from specrelease_api.compatibility import Facts, check, check_credentials
from specrelease_api.engines import driver_of
from specrelease_api.engines.checks import unknown_method
from specrelease_api.names import API_VERSION, MAX_GROUPED_NAME, MAX_RELEASE_NAME
from specrelease_api.pod import GROUP_VARIABLES
from specrelease_api.release import ReleaseSpec, Template
from specrelease_api.schema import schema_of
from specrelease_api.wire import DNS_LABEL, Json, without_nulls
from specrelease_api.words import is_in_bucket

Path = tuple[str | int, ...]

_ENVELOPE = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("annotations", "creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp"),
    *("finalizers", "generateName", "generation", "labels", "managedFields", "name"),
    *("namespace", "ownerReferences", "resourceVersion", "selfLink", "uid"),
)
_WHOLE = r"-?(0|[1-9]\d{0,17})"
_UNQUOTED = {
    "int_type": _WHOLE,
    "float_type": _WHOLE + r"(\.\d+)?(e[-+]?\d\d?)?",
    "bool_type": "true|false",
}
_TARGET, _PROPOSER = {"model": "stand-in"}, {"method": "none"}
_STAND_INS: dict[Path, Json] = {
    ("bundle",): {"target": _TARGET, "proposer": _PROPOSER},
    ("bundle", "target"): _TARGET,
    ("bundle", "proposer"): _PROPOSER,
}


@dataclass(frozen=True)
class Problem:
    path: Path
    message: str
    only_warns: bool = False

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        line = f"{''.join(steps).lstrip('.')}: {self.message}"
        return "".join(it if it.isprintable() else repr(it)[1:-1] for it in line)


def validate(document: Json, *, warnings: bool = False) -> list[Problem]:
    problems = list(_envelope_problems(document))
    if not isinstance(document.get("spec"), dict):
        return [*problems, Problem(("spec",), "a mapping is required")]
    spec, field_problems = _salvage(document["spec"])
    problems += field_problems
    if spec is not None:
        problems += [
            Problem(("spec", "bundle", *fault.field.split(".")), fault.message)
            for fault in check_credentials(spec.bundle) or check(spec.bundle, Facts())
        ]
        problems += _query_problems(spec.canary.prometheus)
        problems += _pod_problems(("spec", "template"), spec.template)
        name = str(value_at(document, ("metadata", "name")))
        if spec.bundle.runtime.topology.nodes and len(name) > MAX_GROUPED_NAME:
            why = f"a release that spans nodes takes at most {MAX_GROUPED_NAME} characters"
            problems.append(Problem(("metadata", "name"), why))
        if spec.sealing and spec.sealing.resources:
            from specrelease_api.pod_fields import resource_findings

            found = resource_findings(spec.sealing.resources)
            problems += (Problem(("spec", "sealing", *path), why) for path, why in found)
        if spec.drafter is not None:
            problems += _pod_problems(("spec", "drafter", "template"), spec.drafter.template)
        if spec.bundle.runtime.is_stock:
            faulty = {it.path for it in problems}
            problems += (it for it in _stock_problems(spec) if it.path not in faulty)
    return [it for it in problems if warnings or not it.only_warns]


def meant(error: ErrorDetails) -> Any:
    """The one value that a text in needless quotes or in the wrong case can stand for, or None."""
    given = error["input"]
    if not isinstance(given, str):
        return None
    word = given.strip().lower()
    if error["type"] in ("enum", "literal_error"):
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return next((it for it in choices if it.lower() == word), None)
    if error["type"] == "string_pattern_mismatch" and error["loc"][-2:] == ("proposer", "method"):
        return word if re.fullmatch(error["ctx"]["pattern"], word) else None
    pattern = _UNQUOTED.get(error["type"])
    return json.loads(word) if pattern and re.fullmatch(pattern, word, re.ASCII) else None


def _stock_problems(spec: ReleaseSpec) -> Iterator[Problem]:
    runtime = spec.bundle.runtime
    copies = driver_of(spec.bundle).data_parallel(spec.bundle)
    needed = runtime.topology.tp * runtime.topology.pp * copies
    yield from _passed_through(spec)
    gpus = sum(count for name, count in spec.devices.items() if name.endswith("/gpu"))
    nodes = runtime.topology.nodes or 1
    if 0 < gpus * nodes < needed:
        yield Problem(
            ("spec", "bundle", "runtime", "topology"),
            f"tp times pp{' times the data-parallel size' * (copies > 1)} takes {needed} GPUs, "
            f"but template gives {f'each of {nodes} pods' if nodes > 1 else 'a pod'} {gpus}",
            only_warns=not driver_of(spec.bundle).needs_every_device,
        )
    if spec.bundle.speculates and not (spec.canary.gate.peak_concurrency or runtime.max_batch):
        yield Problem(
            ("spec", "canary", "gate", "peakConcurrency"),
            "with neither this nor runtime.maxBatch, the gate cannot promote the release until "
            "one of its pods has served for a day",
            only_warns=True,
        )


def _passed_through(spec: ReleaseSpec) -> Iterator[Problem]:
    bundle, at = spec.bundle, ("spec", "bundle")
    if why := unknown_method(bundle):
        message = f"{why.partition(';')[0]}, so your image must"
        yield Problem((*at, "proposer", "method"), message, only_warns=True)
    if is_in_bucket(bundle.target.model):
        message = "a bucket's files go unchecked, and only common families' turns are guarded"
        yield Problem((*at, "target", "model"), message, only_warns=True)
    for adapter in (bundle.adapters and bundle.adapters.lora) or ():
        if adapter.name in spec.service.served_model_names:
            message = f"{adapter.name} is also in service.servedModelNames: rename one"
            yield Problem((*at, "adapters", "lora"), message)
    own = spec.own_container
    listed = own["env"] if isinstance(own.get("env"), list) else []
    defined = [it.get("name") for it in listed if isinstance(it, dict)]
    defined += GROUP_VARIABLES if bundle.runtime.topology.nodes else ()
    for name in bundle.runtime.expand or ():
        if name not in defined and not own.get("envFrom"):
            message = f"template's container runtime has no variable {name}: add it to its env"
            yield Problem((*at, "runtime", "expand"), message)


def _query_problems(prometheus: Prometheus | None) -> Iterator[Problem]:
    for at, it in enumerate(prometheus.checks if prometheus else ()):
        for written, name in it.unfilled.items():
            known = difflib.get_close_matches(name, PLACEHOLDERS, n=1) or PLACEHOLDERS
            yield Problem(
                ("spec", "canary", "prometheus", "checks", at, "query"),
                f"{written} is not filled in; write {' or '.join(f'${it}' for it in known)}",
            )


def _envelope_problems(document: Json) -> Iterator[Problem]:
    for key, expected in (("apiVersion", API_VERSION), ("kind", "SpeculativeRelease")):
        if document.get(key) != expected:
            yield Problem((key,), f"must be {expected}")
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    for parent, given, known in (((), document, _ENVELOPE), (("metadata",), metadata, _METADATA)):
        yield from (_unknown((*parent, key), known) for key in given if key not in known)
    name = metadata.get("name")
    if not isinstance(name, str) or not re.match(DNS_LABEL, name) or len(name) > MAX_RELEASE_NAME:
        yield Problem(
            ("metadata", "name"),
            f"must be a DNS label of at most {MAX_RELEASE_NAME} characters "
            "that starts with a letter: a-z, 0-9 and -",
        )


def _salvage(written: Json) -> tuple[ReleaseSpec | None, list[Problem]]:
    """Rules across fields run only on sound fields, so each faulty one is set aside in turn."""
    data = without_nulls(written)
    problems: list[Problem] = []
    set_aside: set[Path] = set()
    while True:
        try:
            text = json.dumps(data, default=str)
            return ReleaseSpec.model_validate_json(text, strict=True, by_name=False), problems
        except ValidationError as failure:
            errors = {_field_path(data, error): error for error in reversed(failure.errors())}
        for path, error in reversed(errors.items()):
            # A fault that only follows from one already reported is left out.
            if not any(gone[: len(path)] == path for gone in set_aside):
                problems.append(_problem(path, error))
        if () in errors:
            return None, problems
        set_aside |= {path for path, error in errors.items() if error["type"] != "extra_forbidden"}
        for path, error in errors.items():
            _set_aside(data, path, missing=error["type"] == "missing")
        if json.dumps(data, default=str) == text:  # Another round would find the same faults.
            return None, problems


def _set_aside(data: Json, path: Path, *, missing: bool) -> None:
    """Remove the field, or else the nearest thing around it that a release can do without."""
    if missing and path not in _STAND_INS:
        path = path[:-1]
    while isinstance(path[-1], int):  # Removing an item would renumber the others.
        path = path[:-1]
    parent = value_at(data, path[:-1])
    if isinstance(parent, dict):
        parent.pop(path[-1], None)
        if path in _STAND_INS:
            parent[path[-1]] = without_nulls(_STAND_INS[path])


def value_at(data: Any, path: Path) -> Any:
    for step in path:
        try:
            data = data[step]
        except (IndexError, KeyError, TypeError):
            return None
    return data


def _field_path(data: Json, error: ErrorDetails) -> Path:
    """Without the name of a union's branch, which pydantic appends."""
    path = error["loc"]
    parent = value_at(data, path[:-1])
    is_branch = error["type"] != "missing" and error["input"] == parent
    return path if isinstance(parent, dict | list) and not is_branch else path[:-1]


def _problem(path: Path, error: ErrorDetails) -> Problem:
    full, given = ("spec", *path), error["input"]
    if (value := meant(error)) is not None and path == error["loc"]:
        # It is plain what was meant, but kubectl would send it as it is.
        fix = value if isinstance(value, str) else f"{json.dumps(value)} without quotes"
        return Problem(full, f"the API server refuses {given!r:.80}; write {fix}")
    match error["type"]:
        case "extra_forbidden":
            node = schema_of(ReleaseSpec)
            for step in path[:-1]:
                node = node["items"] if isinstance(step, int) else node["properties"][step]
            return _unknown(full, tuple(node["properties"]))
        case "missing":
            return Problem(full, "is required")
        case "enum" | "literal_error":
            return Problem(full, f"{given!r:.80} is not supported; use {error['ctx']['expected']}")
        case "value_error":
            return Problem(full, str(error["ctx"]["error"]))
        case _ if path != error["loc"]:
            return Problem(full, f"should be a whole number or a percentage, not {given!r:.80}")
    message = error["msg"].replace("Tuple", "List").removeprefix("Input ")
    return Problem(
        full, message if isinstance(given, dict | list) else f"{message}, not {given!r:.80}"
    )


def _pod_problems(root: Path, template: Template | None) -> list[Problem]:
    if template is None or template.spec is None:
        return []
    # Slow to import, and most releases need none of it.
    from specrelease_api.pod_fields import pod_findings

    findings = dict(pod_findings(template.spec))
    return [Problem((*root, "spec", *path), why) for path, why in findings.items()]


def _unknown(path: Path, known: tuple[str, ...]) -> Problem:
    guess = difflib.get_close_matches(str(path[-1]), known, n=1)
    return Problem(path, f"unknown field; did you mean {guess[0]}?" if guess else "unknown field")
