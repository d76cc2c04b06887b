"""Checks a bundle against its models' metadata, and fills in every digest."""

from dataclasses import replace

from specrelease_api.bundle import Bundle, Method, digest_of
from specrelease_api.compatibility import Facts, ModelFacts, SealResult, check
from specrelease_pod.head_config import is_head, parse_head
from specrelease_pod.model_config import ModelConfigError, parse_config
from specrelease_pod.sealing.sources import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    Source,
    artifact_digest,
    locate,
    read_vocabulary,
)


def seal(bundle: Bundle, kernel_build: str) -> SealResult:
    """`kernel_build` names our engine's kernels. Raises SourceError for unreadable metadata."""
    if bundle.runtime.is_stock:
        # Only stock engines need the GGUF library, which is slow to import.
        from specrelease_pod.sealing.stock import seal_stock

        return seal_stock(bundle)
    proposer = bundle.proposer
    source = locate(bundle.target.model, bundle.target.revision)
    target = _read_facts(source, source.weights_digest())
    facts = Facts(target=target, kernel_build=kernel_build)
    if proposer.method is not Method.NONE:
        proposer = proposer.replace(vocabulary=target.vocabulary)
    if proposer.model is not None:
        draft_source = locate(proposer.model, proposer.revision)
        if proposer.method is Method.EAGLE3 or is_head(draft_source.read_json("config.json")):
            draft = _head_facts(replace(draft_source, may_be_pickled=True), source, target)
            if proposer.method is Method.DRAFT:
                draft = replace(draft, unsupported="it is an EAGLE-3 head: use method eagle3")
        else:
            draft = _read_facts(draft_source, artifact_digest(draft_source))
        facts = replace(facts, draft=draft)
        proposer = proposer.replace(revision=draft_source.commit, artifact=draft.checkpoint)

    if faults := check(bundle, facts):
        return SealResult(faults=faults)
    pinned_target = bundle.target.replace(
        revision=source.commit,
        checkpoint=target.checkpoint,
        config=target.config,
        tokenizer=target.tokenizer,
    )
    runtime = bundle.runtime.replace(kernel_build=facts.kernel_build)
    return SealResult(
        bundle=bundle.replace(target=pinned_target, proposer=proposer, runtime=runtime)
    )


def _head_facts(source: Source, target_source: Source, target: ModelFacts) -> ModelFacts:
    """A head has no tokenizer of its own."""
    facts = replace(target, name=source.name, checkpoint=artifact_digest(source), unsupported=None)
    try:
        head = parse_head(source.read_json("config.json"))
    except ModelConfigError as error:
        return replace(facts, unsupported=str(error))
    if target.unsupported:
        return facts
    config = parse_config(target_source.read_json("config.json"))
    return replace(
        facts, misfits=tuple(head.misfits(config, target.name if target_source.commit else ""))
    )


def _read_facts(source: Source, checkpoint: str) -> ModelFacts:
    vocabulary, special_tokens = read_vocabulary(source)
    facts = ModelFacts(
        name=source.name,
        checkpoint=checkpoint,
        config=source.digest(CONFIG_FILES),
        tokenizer=source.digest(TOKENIZER_FILES),
        vocabulary=digest_of(sorted((id_, token) for token, id_ in vocabulary.items())),
        tokens=len(vocabulary),
        special_tokens=special_tokens,
    )
    try:
        config = parse_config(source.read_json("config.json"))
    except ModelConfigError as error:
        return replace(facts, unsupported=str(error))
    return replace(facts, output_rows=config.vocab_size, max_context=config.max_positions)
