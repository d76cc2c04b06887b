"""An experiment on disk: a manifest that is written once, and a journal that only grows."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specrelease_api.bundle import digest_of
from specrelease_api.wire import Json, within
from specrelease_evidence.evaluation.design import EvaluationError
from specrelease_evidence.evaluation.experiment import Manifest, PlayedBlock

_BUNDLES = "bundles.json"
MANIFEST, JOURNAL, REPORT, PAGE = "manifest.json", "trials.jsonl", "report.json", "report.html"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EvaluationError(f"another run is using {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def manifest(self) -> Manifest | None:
        path = self.path / MANIFEST
        if not path.exists():
            if found := [it for it in (JOURNAL, REPORT, PAGE) if (self.path / it).exists()]:
                raise EvaluationError(f"{self.path} has a {found[0]} but no {MANIFEST}")
            return None
        try:
            document = json.loads(path.read_bytes())
            if document["experiment"] != digest_of(document["manifest"]):
                raise EvaluationError(f"{path} was edited: it no longer has its own digest")
            return Manifest.model_validate(document["manifest"])
        except (ValueError, LookupError, TypeError):
            raise EvaluationError(f"{path} is not a manifest that this version reads") from None

    def freeze(self, manifest: Manifest) -> None:
        document = {"experiment": manifest.id, "manifest": manifest.to_json()}
        self.write(MANIFEST, json.dumps(document, indent=2) + "\n")

    def trials(self, manifest: Manifest) -> list[PlayedBlock]:
        """A last line that a crash cut short is removed."""
        path, experiment = self.path / JOURNAL, manifest.id
        *lines, torn = path.read_bytes().split(b"\n") if path.exists() else [b""]
        trials, seen = [], set()
        for number, line in enumerate(lines, start=1):
            try:
                trial = PlayedBlock.model_validate_json(line)
            except ValueError:
                raise EvaluationError(f"{path}: line {number} is damaged") from None
            if trial.experiment != experiment:
                raise EvaluationError(f"{path}: line {number} is from another experiment")
            if (trial.cell, trial.block) in seen:
                raise EvaluationError(f"{path}: line {number} repeats a block")
            seen |= {(trial.cell, trial.block)} if trial.whole else set()
            trials.append(trial)
        if torn:
            os.truncate(path, path.stat().st_size - len(torn))
        return trials

    def append(self, trial: PlayedBlock) -> None:
        with (self.path / JOURNAL).open("a", encoding="utf-8") as file:
            file.write(trial.model_dump_json(exclude_defaults=True) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def keep_bundles(self, bundles: dict[str, Json | None]) -> None:
        self.write(_BUNDLES, json.dumps(bundles, indent=2) + "\n")

    def bundle_of(self, policy: str) -> Json | None:
        """None where its endpoint did not say."""
        with suppress(OSError, ValueError, AttributeError):
            return within(json.loads((self.path / _BUNDLES).read_text()), policy) or None
        return None

    def write(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)
