"""Seals a bundle for a stock engine, whose models need not be ones that our runtime can read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import huggingface_hub as hub

from specrelease_api.bundle import Bundle, Method, Proposer, Target, digest_of
from specrelease_api.compatibility import Facts, ModelFacts, SealResult, check
from specrelease_api.engines import driver_of
from specrelease_api.engines.llama_cpp import gguf_file
from specrelease_runtime.agent.convert import Unconvertible, convertible
from specrelease_runtime.sealing.sources import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    Source,
    SourceError,
    explained,
    locate,
    read_vocabulary,
)

_FIRST_SHARD = re.compile(r"(.+)-00001-of-(\d{5})\.gguf")
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt")


@dataclass(frozen=True)
class _Weights(Source):
    files: tuple[str, ...] = ()

    def weight_files(self) -> list[str]:
        return list(self.files)


def seal_stock(bundle: Bundle) -> SealResult:
    """Raises SourceError where the metadata cannot be read."""
    if faults := check(bundle, Facts()):
        return SealResult(faults=faults)
    target, proposer = bundle.target, bundle.proposer
    source = _locate(bundle, target)
    facts = Facts(target=(read := _read_facts(bundle, source)))
    target = target.replace(
        revision=source.commit,
        checkpoint=read.checkpoint,
        config=read.config,
        tokenizer=read.tokenizer,
    )
    if proposer.model is not None:
        source = _locate(bundle, proposer)
        draft = _read_facts(bundle, source)
        if proposer.method is not Method.DRAFT or not (draft.tokens and read.tokens):
            # A head has no tokenizer of its own, and one that cannot be read is left to the engine.
            shared = {"vocabulary": read.vocabulary, "special_tokens": read.special_tokens}
            draft = replace(draft, **shared)  # type: ignore[arg-type]
        facts = replace(facts, draft=draft)
        proposer = proposer.replace(revision=source.commit, artifact=draft.checkpoint)
    if faults := check(bundle, facts):
        return SealResult(faults=faults)
    return SealResult(bundle=bundle.replace(target=target, proposer=proposer))


def fetch_verified(sealed: Bundle, part: Target | Proposer) -> Path:
    """The folder that holds all of the model's files."""
    source = _locate(sealed, part)
    if source.commit is not None:
        with explained(source.name):
            files = source.weight_files()
            hub.snapshot_download(source.name, revision=source.commit, allow_patterns=files)
    found = [source.weights_digest(trust_hub=False), *_metadata_digests(source)]
    if isinstance(part, Target):
        pinned = [part.checkpoint, part.config, part.tokenizer]
    else:
        pinned = [part.artifact]
    if found[: len(pinned)] != pinned:
        raise SourceError(f"{source.name} has changed since it was sealed")
    return source.folder


def _locate(bundle: Bundle, part: Target | Proposer) -> Source:
    model = part.model or ""
    file = gguf_file(part) if driver_of(bundle).reads_gguf else None
    if file is None:
        source = locate(model, part.revision)
        return _Weights(model, source.folder, source.commit, _checkpoint_files(source))
    source = locate(model.removesuffix(f"/{file}") or "/", part.revision)
    files: tuple[str, ...] = (file,)
    if shards := _FIRST_SHARD.fullmatch(file):
        stem, count = shards.groups()
        files = tuple(f"{stem}-{n + 1:05}-of-{count}.gguf" for n in range(int(count)))
    if source.commit is None and not (source.folder / file).is_file():
        raise SourceError(f"there is no file {source.folder / file}")
    return _Weights(model, source.folder, source.commit, files)


def _checkpoint_files(source: Source) -> tuple[str, ...]:
    if (source.folder / source.weight_files()[0]).exists() or len(source.weight_files()) > 1:
        return tuple(source.weight_files())
    with explained(source.name):
        listed = (
            hub.list_repo_files(source.name, revision=source.commit)
            if source.commit
            else [path.name for path in source.folder.iterdir()]
        )
    for pattern in _WEIGHT_PATTERNS:
        if files := sorted(
            name for name in listed if "/" not in name and Path(name).match(pattern)
        ):
            return tuple(files)
    raise SourceError(f"{source.name} has no weights; for a GGUF file, name it in `file`")


def _is_gguf(source: Source) -> bool:
    return source.weight_files()[0].endswith(".gguf")


def _metadata_digests(source: Source) -> tuple[str, str]:
    """A GGUF file holds its own configuration and tokenizer."""
    config, tokenizer = ((), ()) if _is_gguf(source) else (CONFIG_FILES, TOKENIZER_FILES)
    return source.digest(config), source.digest(tokenizer)


def _read_facts(bundle: Bundle, source: Source) -> ModelFacts:
    vocabulary: dict[str, int] = {}
    special: dict[str, int] = {}
    unsupported = None
    if _is_gguf(source):
        vocabulary = _gguf_vocabulary(source)
    elif (source.folder / "tokenizer.json").exists():
        vocabulary, special = read_vocabulary(source)
    if driver_of(bundle).reads_gguf and not _is_gguf(source):
        try:
            convertible(source)
        except Unconvertible as error:
            unsupported = str(error)
    config, tokenizer = _metadata_digests(source)
    return ModelFacts(
        name=source.name,
        checkpoint=source.weights_digest(trust_hub=True),
        config=config,
        tokenizer=tokenizer,
        vocabulary=digest_of(sorted((id_, token) for token, id_ in vocabulary.items())),
        tokens=len(vocabulary),
        special_tokens={} if driver_of(bundle).reads_gguf else special,
        unsupported=unsupported,
    )


def _gguf_vocabulary(source: Source) -> dict[str, int]:
    """Empty for a file on the hub, whose header would take a download."""
    if source.commit is not None:
        return {}
    try:
        fields = gguf.GGUFReader(source.folder / source.weight_files()[0]).fields
        tokens, kinds = (
            fields[f"tokenizer.ggml.{it}"].contents() for it in ("tokens", "token_type")
        )
    except (ValueError, KeyError, IndexError, OSError) as error:
        raise SourceError(f"cannot read {source.name} as GGUF: {error}") from error
    used = (id_ for id_, kind in enumerate(kinds) if kind != gguf.TokenType.UNUSED)
    return {tokens[id_]: id_ for id_ in used}
