"""A model's files, from the Hugging Face hub or a folder, and their digests.

A file's hash is the one that the hub lists or that of its bytes. Its name in a cache is neither.
"""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from specrelease_api.bundle import Bundle, Method, abbreviate, digest_of
from specrelease_pod.sealing import hub, progress
from specrelease_pod.sealing.hub import SourceError as SourceError

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SINGLE_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"
SHARD_INDEX = "model.safetensors.index.json"
METADATA = (*CONFIG_FILES, *TOKENIZER_FILES, SHARD_INDEX)
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    """A model whose metadata is in `folder`; a hub model's weights may not be there yet."""

    name: str
    folder: Path
    commit: str | None
    listing: hub.Listing | None = None
    """Set only for sealing, which then downloads nothing large. A pod hashes every byte."""
    may_be_pickled: bool = field(default=False, kw_only=True)
    """For an EAGLE-3 head, as the first were published."""

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            document = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            raise SourceError(f"{self.name} has no {file}") from None
        except (OSError, ValueError) as error:
            raise SourceError(f"cannot read {file} of {self.name}: {error}") from error
        if not isinstance(document, dict):
            raise SourceError(f"{file} of {self.name} is not a JSON object")
        return document

    def weight_files(self) -> list[str]:
        if not (self.folder / SHARD_INDEX).exists():
            files = (_SINGLE_WEIGHTS, *[_PICKLED_WEIGHTS] * self.may_be_pickled)
            found = (
                it for it in files if it in (self.listing or ()) or (self.folder / it).exists()
            )
            return [next(found, _SINGLE_WEIGHTS)]
        return sorted(set(self.read_json(SHARD_INDEX).get("weight_map", {}).values()))

    def digest(self, files: tuple[str, ...]) -> str:
        """Of those of `files` that the model has."""
        present = [file for file in files if (self.folder / file).exists()]
        return digest_of({file: _hash(self.folder / file) for file in present})

    def weights_digest(self) -> str:
        files = self.weight_files()
        with ThreadPoolExecutor() as pool:
            return digest_of(dict(zip(files, pool.map(self._weights_hash, files), strict=True)))

    def file_names(self) -> list[str]:
        if self.commit is None or hub.is_offline():
            return [path.name for path in self.folder.glob("*") if path.is_file()]
        return list(self.listing or hub.list_files(self.name, self.commit))

    def download_weights(self) -> None:
        if self.commit is not None:
            hub.download(self.name, self.commit, replace(self, may_be_pickled=False).weight_files())
            if self.may_be_pickled and not (self.folder / self.weight_files()[0]).exists():
                hub.download(self.name, self.commit, [_PICKLED_WEIGHTS])

    def _weights_hash(self, file: str) -> str:
        if self.listing and file in self.listing:
            if listed := self.listing[file]:
                return listed
            hub.download(self.name, self.commit, [file])
        if not (self.folder / file).exists():
            cached = " in the cache" if self.commit and hub.is_offline() else ""
            kind = "; only safetensors weights are read" if file == _SINGLE_WEIGHTS else ""
            raise SourceError(f"{self.name} has no {file}{cached}{kind}")
        return _hash(self.folder / file)


def locate(model: str, revision: str | None, metadata: Sequence[str] = METADATA) -> Source:
    """Find a model as it is now, downloading only its metadata."""
    if _folder(model) or hub.is_offline():
        return locate_sealed(model, revision, metadata)
    commit = hub.resolve(model, revision)
    listing = hub.list_files(model, commit)
    # By the revision's own name, which the cache then knows when it is offline.
    folder = hub.download(model, revision, metadata)
    missing = [file for file in metadata if file in listing and not (folder / file).exists()]
    if folder.name != commit or missing:
        raise SourceError(f"cannot fetch {model}: the hub stopped serving its commit {commit}")
    return Source(model, folder, commit, listing)


def locate_sealed(model: str, commit: str | None, metadata: Sequence[str] = METADATA) -> Source:
    """The cache serves if the hub does not, so that an outage keeps no pod from starting."""
    if folder := _folder(model):
        return Source(model, folder, commit=None)
    folder = hub.download(model, commit, metadata)
    return Source(model, folder, commit=folder.name)


def fetch_target(sealed: Bundle) -> Path:
    target = sealed.target
    source = locate_sealed(target.model, target.revision)
    verify(source, "configuration", target.config, source.digest(CONFIG_FILES))
    verify(source, "tokenizer", target.tokenizer, source.digest(TOKENIZER_FILES))
    source.download_weights()
    verify(source, "weights", target.checkpoint, source.weights_digest())
    return source.folder


def fetch_draft(sealed: Bundle) -> Path:
    proposer = sealed.proposer
    if proposer.model is None:
        raise SourceError(f"method {proposer.method} has no draft model")
    source = locate_sealed(proposer.model, proposer.revision)
    source = replace(source, may_be_pickled=proposer.method is Method.EAGLE3)
    source.download_weights()
    verify(source, "draft files", proposer.artifact, artifact_digest(source))
    return source.folder


def artifact_digest(source: Source) -> str:
    """A draft's weights and configuration together."""
    return digest_of([source.weights_digest(), source.digest(CONFIG_FILES)])


def read_vocabulary(source: Source) -> tuple[dict[str, int], dict[str, int]]:
    try:
        tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise SourceError(f"cannot read tokenizer.json of {source.name}: {error}") from error
    added = tokenizer.get_added_tokens_decoder()
    special = {token.content: id_ for id_, token in added.items() if token.special}
    return tokenizer.get_vocab(), special


def verify(source: Source, part: str, sealed: str | None, found: str) -> None:
    if sealed is not None and sealed != found:
        raise SourceError(
            f"{source.name} has changed since it was sealed, or the seal is wrong: {part} "
            f"{abbreviate(found)}, sealed as {abbreviate(sealed)}. Restore the files; or, if it "
            "was never promoted, `kubectl specrelease retry` seals it again"
        )


def _folder(model: str) -> Path | None:
    """None for a model on the hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_absolute() or model.startswith("."):
        raise SourceError(f"there is no folder {model}")
    return None


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                progress.advance()
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()
