"""A model's files, from the Hugging Face hub or a folder, and their digests."""

import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from tokenizers import Tokenizer

from specrelease_api.bundle import Bundle, digest_of

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SINGLE_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_METADATA = (*CONFIG_FILES, *TOKENIZER_FILES, _SHARD_INDEX)
_SHA256 = re.compile(r"[0-9a-f]{64}")


class SourceError(Exception):
    """A model's files cannot be had, or are not the ones that were sealed."""


@dataclass(frozen=True)
class Source:
    """A model whose metadata is in `folder`; a hub model's weights may not be there yet."""

    name: str
    folder: Path
    commit: str | None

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
        if not (self.folder / _SHARD_INDEX).exists():
            return [_SINGLE_WEIGHTS]
        return sorted(set(self.read_json(_SHARD_INDEX).get("weight_map", {}).values()))

    def digest(self, files: tuple[str, ...]) -> str:
        """Of those of `files` that the model has."""
        present = [file for file in files if (self.folder / file).exists()]
        return digest_of({file: _hash(self.folder / file) for file in present})

    def weights_digest(self, *, trust_hub: bool) -> str:
        """With `trust_hub`, from the hub's own hashes, so that nothing large is downloaded."""
        files = self.weight_files()
        hash_file = self._listed_hash if trust_hub and self.commit else self._measured_hash
        with explained(self.name), ThreadPoolExecutor() as pool:
            return digest_of(dict(zip(files, pool.map(hash_file, files), strict=True)))

    def _measured_hash(self, file: str) -> str:
        if not (self.folder / file).exists():
            raise SourceError(f"{self.name} has no {file}; only safetensors weights are read")
        return _hash(self.folder / file)

    def _listed_hash(self, file: str) -> str:
        cached = self.folder / file
        if cached.exists():
            listed = cached.resolve().name
        else:
            url = hub.hf_hub_url(self.name, file, revision=self.commit)
            listed = hub.get_hf_file_metadata(url).etag or ""
        if _SHA256.fullmatch(listed):
            return listed
        # Small files are listed by their git hash.
        return _hash(Path(hub.hf_hub_download(self.name, file, revision=self.commit)))


def locate(model: str, revision: str | None) -> Source:
    """Find a model, downloading only its metadata."""
    path = Path(model).expanduser()
    if path.is_dir():
        return Source(model, path, commit=None)
    if path.is_absolute() or model.startswith("."):
        raise SourceError(f"there is no folder {model}")
    with explained(model):
        folder = Path(hub.snapshot_download(model, revision=revision, allow_patterns=[*_METADATA]))
    return Source(model, folder, commit=folder.name)


def fetch(model: str, revision: str | None = None) -> Path:
    """The folder that holds all of a model's files."""
    return _with_weights(model, revision).folder


def fetch_target(sealed: Bundle) -> Path:
    target = sealed.target
    source = _with_weights(target.model, target.revision)
    _verify(source, "configuration", target.config, source.digest(CONFIG_FILES))
    _verify(source, "tokenizer", target.tokenizer, source.digest(TOKENIZER_FILES))
    _verify(source, "weights", target.checkpoint, source.weights_digest(trust_hub=False))
    return source.folder


def fetch_draft(sealed: Bundle) -> Path:
    proposer = sealed.proposer
    if proposer.model is None:
        raise SourceError(f"method {proposer.method} has no draft model")
    source = _with_weights(proposer.model, proposer.revision)
    _verify(source, "draft files", proposer.artifact, artifact_digest(source, trust_hub=False))
    return source.folder


def artifact_digest(source: Source, *, trust_hub: bool) -> str:
    """A draft's weights and configuration together."""
    return digest_of([source.weights_digest(trust_hub=trust_hub), source.digest(CONFIG_FILES)])


def read_vocabulary(source: Source) -> tuple[dict[str, int], dict[str, int]]:
    try:
        tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise SourceError(f"cannot read tokenizer.json of {source.name}: {error}") from error
    added = tokenizer.get_added_tokens_decoder()
    special = {token.content: id_ for id_, token in added.items() if token.special}
    return tokenizer.get_vocab(), special


def _with_weights(model: str, revision: str | None) -> Source:
    source = locate(model, revision)
    if source.commit is not None:
        with explained(model):
            files = source.weight_files()
            hub.snapshot_download(model, revision=source.commit, allow_patterns=files)
    return source


def _verify(source: Source, part: str, sealed: str | None, found: str) -> None:
    if sealed is not None and sealed != found:
        raise SourceError(f"{source.name} has changed since it was sealed: {part} {found}")


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def explained(model: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except GatedRepoError as error:
        raise SourceError(f"{model} is gated: set HF_TOKEN to a token with access") from error
    except RepositoryNotFoundError as error:
        raise SourceError(f"the hub has no {model}, or it is private to this token") from error
    except RevisionNotFoundError as error:
        raise SourceError(f"{model} has no such revision") from error
    except Exception as error:  # The hub client passes on its HTTP library's errors too.
        detail = str(error).strip().partition("\n")[0]
        raise SourceError(f"cannot fetch {model}: {detail}") from error
