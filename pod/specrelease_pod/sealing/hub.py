"""What the Hugging Face hub says of a model.

Its client answers from the cache whenever the hub fails. A pod may rely on that, since it checks
the files against its seal. Sealing may not, since the cache can be stale or partial.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as client
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile

Listing = dict[str, str | None]
"""A commit's files, each with its SHA-256 where the hub gives one."""

_SHA256 = re.compile(r"[0-9a-f]{64}")
_TIMEOUT_SECONDS = 60


class SourceError(Exception):
    """A model's files cannot be had, or are not the ones that were sealed."""


def is_offline() -> bool:
    return client.constants.HF_HUB_OFFLINE


def resolve(model: str, revision: str | None) -> str:
    """The commit that the revision names now."""
    with _explained(model, "; to use the cache alone, set HF_HUB_OFFLINE=1"):
        return str(
            client.HfApi().model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS).sha
        )


def list_files(model: str, commit: str) -> Listing:
    with _explained(model):
        entries = client.HfApi().list_repo_tree(model, revision=commit, recursive=True)
        return {it.path: _listed_hash(it) for it in entries if isinstance(it, RepoFile)}


def download(model: str, revision: str | None, files: Sequence[str]) -> Path:
    """The commit's folder in the cache, with those of `files` that could be had."""
    with _explained(model):
        return Path(client.snapshot_download(model, revision=revision, allow_patterns=[*files]))


def _listed_hash(file: RepoFile) -> str | None:
    """Small files have only a git hash, and a gated model's hashes may be masked."""
    return file.lfs.sha256 if file.lfs and _SHA256.fullmatch(file.lfs.sha256) else None


@contextmanager
def _explained(model: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise SourceError(f"{model} is gated: set HF_TOKEN to a token with access") from error
    except RepositoryNotFoundError as error:
        raise SourceError(f"the hub has no {model}, or it is private to this token") from error
    except RevisionNotFoundError as error:
        raise SourceError(f"{model} has no such revision") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        raise SourceError(f"cannot fetch {model}: the hub answered {status}{advice}") from error
    except Exception as error:  # The hub client passes on its HTTP library's errors too.
        detail = str(error).strip().partition("\n")[0]
        raise SourceError(f"cannot fetch {model}: {detail}{advice}") from error
