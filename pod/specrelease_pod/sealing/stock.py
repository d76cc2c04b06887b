"""Seals a bundle for a stock engine, whose models need not be ones that our runtime can read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import gguf

from specrelease_api.bundle import Bundle, Method, Proposer, Target, digest_of
from specrelease_api.compatibility import Facts, ModelFacts, SealResult, check
from specrelease_api.engines import driver_of, with_control
from specrelease_api.engines.driver import commit_of
from specrelease_api.engines.llama_cpp import gguf_file
from specrelease_api.wire import Json
from specrelease_api.words import is_in_bucket
from specrelease_pod.sealing.adapters import seal_adapters
from specrelease_pod.sealing.convert import Unconvertible, convertible
from specrelease_pod.sealing.sources import (
    CONFIG_FILES,
    METADATA,
    SHARD_INDEX,
    TOKENIZER_FILES,
    Source,
    SourceError,
    locate,
    locate_sealed,
    read_vocabulary,
    verify,
)

_FIRST_SHARD = re.compile(r"(.+)-00001-of-(\d{5})\.gguf")
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt")
_BIN_INDEX = "pytorch_model.bin.index.json"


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
    adapters = bundle.adapters and seal_adapters(bundle.adapters)
    read = draft = None
    if is_in_bucket(target.model):
        target = target.replace(unchecked=True)
    else:
        source = _locate(bundle, target, locate)
        read = _read_facts(bundle, source)
        target = target.replace(
            revision=source.commit,
            checkpoint=read.checkpoint,
            config=read.config,
            tokenizer=read.tokenizer,
        )
    if is_in_bucket(proposer.model):
        proposer = proposer.replace(unchecked=True)
    elif proposer.model is not None:
        source = _locate(bundle, proposer, locate)
        draft = _read_facts(bundle, source)
        if read and (proposer.method is not Method.DRAFT or not (draft.tokens and read.tokens)):
            # A head has no tokenizer of its own, and one that cannot be read is left to the engine.
            draft = replace(draft, vocabulary=read.vocabulary, special_tokens=read.special_tokens)
        proposer = proposer.replace(revision=source.commit, artifact=draft.checkpoint)
    elif proposer.is_in_target and not bundle.is_sealed_file:
        # The head is in the target's repository, where vLLM would look for it on `main`.
        proposer = proposer.replace(revision=commit_of(target))
    facts = Facts(target=read, draft=draft, adapters=adapters.digest if adapters else None)
    if faults := check(bundle, facts):
        return SealResult(faults=faults)
    sealed = bundle.replace(target=target, proposer=proposer, adapters=adapters)
    return SealResult(bundle=with_control(sealed))


def locate_target(sealed: Bundle) -> Source:
    """Of a checkpoint, only the metadata."""
    if gguf_file(target := sealed.target) and driver_of(sealed).reads_gguf:
        return _locate(sealed, target, locate_sealed)
    return locate_sealed(target.model, target.revision)


def fetch_verified(sealed: Bundle, part: Target | Proposer) -> Path:
    """The folder that holds all of the model's files."""
    source = _locate(sealed, part, locate_sealed)
    source.download_weights()
    if isinstance(part, Target):
        config, tokenizer = _metadata_digests(source)
        verify(source, "configuration", part.config, config)
        verify(source, "tokenizer", part.tokenizer, tokenizer)
        verify(source, "weights", part.checkpoint, source.weights_digest())
    else:
        verify(source, "weights", part.artifact, source.weights_digest())
    return source.folder


def _locate(
    bundle: Bundle,
    part: Target | Proposer,
    find: Callable[[str, str | None, Sequence[str]], Source],
) -> Source:
    model = part.model or ""
    file = gguf_file(part) if driver_of(bundle).reads_gguf else None
    if file is None:
        source = find(model, part.revision, METADATA)
        files = _checkpoint_files(source)
    else:
        source = find(model.removesuffix(f"/{file}") or "/", part.revision, ())
        files = _gguf_files(source, file)
    return _Weights(model, source.folder, source.commit, source.listing, files)


def _gguf_files(source: Source, file: str) -> tuple[str, ...]:
    files: tuple[str, ...] = (file,)
    if shards := _FIRST_SHARD.fullmatch(file):
        stem, count = shards.groups()
        files = tuple(f"{stem}-{n + 1:05}-of-{count}.gguf" for n in range(int(count)))
    if source.commit is None and not (source.folder / file).is_file():
        raise SourceError(f"there is no file {source.folder / file}")
    return files


def _checkpoint_files(source: Source) -> tuple[str, ...]:
    """The same choice, whichever of the files a cache happens to hold."""
    usual = source.weight_files()
    if any((source.folder / file).exists() for file in (SHARD_INDEX, *usual)):
        return tuple(usual)
    listed = [name for name in source.file_names() if "/" not in name]
    if usual[0] in listed:
        return tuple(usual)
    if (source.folder / _BIN_INDEX).exists():  # A shard that a cache lacks is then missed.
        listed += source.read_json(_BIN_INDEX).get("weight_map", {}).values()
    for pattern in _WEIGHT_PATTERNS:
        if files := sorted({name for name in listed if Path(name).match(pattern)}):
            return tuple(files)
    raise SourceError(f"{source.name} has no weights; for a GGUF file, name it in `file`")


def is_gguf(source: Source) -> bool:
    return source.weight_files()[0].endswith(".gguf")


def _metadata_digests(source: Source) -> tuple[str, str]:
    """A GGUF file holds its own configuration and tokenizer."""
    config, tokenizer = ((), ()) if is_gguf(source) else (CONFIG_FILES, TOKENIZER_FILES)
    return source.digest(config), source.digest(tokenizer)


def _read_facts(bundle: Bundle, source: Source) -> ModelFacts:
    vocabulary: dict[str, int] = {}
    special: dict[str, int] = {}
    unsupported = None
    padded_tokens = None if is_gguf(source) else _vocab_size(source)
    if is_gguf(source):
        vocabulary, padded_tokens = _gguf_vocabulary(source)
    elif (source.folder / "tokenizer.json").exists():
        vocabulary, special = read_vocabulary(source)
    if driver_of(bundle).reads_gguf and not is_gguf(source):
        try:
            convertible(source)
        except Unconvertible as error:
            unsupported = str(error)
    config, tokenizer = _metadata_digests(source)
    return ModelFacts(
        name=source.name,
        checkpoint=source.weights_digest(),
        config=config,
        tokenizer=tokenizer,
        vocabulary=digest_of(sorted((id_, token) for token, id_ in vocabulary.items())),
        tokens=len(vocabulary),
        special_tokens={} if driver_of(bundle).reads_gguf else special,
        unsupported=unsupported,
        padded_tokens=padded_tokens,
    )


def _vocab_size(source: Source) -> int | None:
    config = source.read_json("config.json") if (source.folder / "config.json").exists() else {}
    text = config.get("text_config")  # A multimodal model's.
    size = (text if isinstance(text, dict) and "vocab_size" in text else config).get("vocab_size")
    return size if isinstance(size, int) else None


def _gguf_vocabulary(source: Source) -> tuple[dict[str, int], int | None]:
    """With its padded size. Unknown for a file on the hub, whose header would take a download."""
    if source.commit is not None:
        return {}, None
    fields = gguf_fields(source)
    tokens, kinds = fields["tokens"], fields["token_type"]
    used = (id_ for id_, kind in enumerate(kinds) if kind != gguf.TokenType.UNUSED)
    return {tokens[id_]: id_ for id_ in used}, len(tokens)


def gguf_fields(source: Source, *optional: str) -> Json:
    """Of its tokenizer."""
    try:
        fields = gguf.GGUFReader(source.folder / source.weight_files()[0]).fields
        found = {it: fields[f"tokenizer.ggml.{it}"] for it in ("tokens", "token_type")}
        found |= {it: field for it in optional if (field := fields.get(f"tokenizer.{it}"))}
        return {name: field.contents() for name, field in found.items()}
    except (ValueError, KeyError, IndexError, OSError) as error:
        raise SourceError(f"cannot read {source.name} as GGUF: {error}") from error
