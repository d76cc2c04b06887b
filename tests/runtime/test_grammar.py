"""Replies under a grammar, in the engine, against a decoder that never takes anything back."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher

from hack.support.tiny import EOS_TOKEN
from specrelease_runtime.engine.request import Finish, Sampling
from specrelease_runtime.engine.rescore import Transcript, rescore
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.grammar import LarkGrammar, LarkGuide, load_vocabulary
from specrelease_runtime.proposers.scripted import ScriptedProposer
from specrelease_runtime.server.schemas import json_rule, source_of
from specrelease_runtime.server.text import Text
from tests.runtime.engines import (
    advance,
    decode_plainly,
    finish,
    make_engine,
    make_request,
    run,
    start,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "tags": {"type": "array", "items": {"enum": ["aa", "ab", 7]}, "minItems": 3, "maxItems": 5},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
SAMPLINGS = (
    Sampling(logprobs=0),
    Sampling(seed=1, temperature=1.0, logprobs=0),
    Sampling(seed=2, temperature=0.8, top_k=3, top_p=0.9, frequency_penalty=0.2, logprobs=0),
)


@pytest.fixture(scope="module")
def text(target_folder):
    return Text(target_folder)


def grammar_of(text, schema=SCHEMA):
    rule = json_rule("", schema, strict=True)
    return LarkGrammar(text.for_grammars, source_of("", f"start: {rule}"))


def requests_of(grammar):
    ends = frozenset({EOS_TOKEN})
    return [
        make_request(id_, sampling, 90, stop_tokens=ends, grammar=grammar)
        for id_, sampling in enumerate(SAMPLINGS)
    ]


class Afresh:
    """A guide that reads the whole reply again for each mask."""

    def __init__(self, grammar, prompt_length=0):
        self._grammar, self._prompt_length = grammar, prompt_length

    def start(self, prompt_length):
        return Afresh(self._grammar, prompt_length)

    def allowed(self, known, drafts):
        matcher = LLMatcher(load_vocabulary(self._grammar.vocabulary), self._grammar.source)
        assert matcher.consume_tokens([*known[self._prompt_length :], *drafts])
        return matcher.compute_logit_bias()


@pytest.fixture(scope="module")
def expected(text, target_model):
    replies = [decode_plainly(target_model, it) for it in requests_of(Afresh(grammar_of(text)))]
    for reply in replies:
        assert reply.finish is Finish.STOP
        jsonschema.validate(json.loads(text.tokenizer.decode(reply.tokens)), SCHEMA)
    return dict(enumerate(replies))


@pytest.mark.parametrize("depth", [0, 1, 3, 8])
@pytest.mark.parametrize("proposer", ["ngram", "draft", "scripted"])
def test_a_reply_under_a_schema_is_the_same_at_every_depth_and_across_preemption(
    text, target_model, draft_model, expected, proposer, depth
):
    engine = make_engine(target_model, draft_model if proposer == "draft" else "ngram", depth)
    if proposer == "scripted":
        script = {id_: reply.tokens for id_, reply in expected.items()}
        engine.use_proposer(ScriptedProposer(script, text.vocabulary))
    received = start(engine, *requests_of(grammar_of(text)))
    while len(received[0].tokens) < 5:
        advance(engine, received)
    engine.scheduler.preempt(engine.scheduler.find(0))
    assert finish(engine, received) == expected
    for count in ("accepted", "rejected"):
        assert any(getattr(it, count) for it in received.values()) == (depth > 0)


def test_rejection_sampling_keeps_to_the_schema(text, target_model, draft_model):
    engine = make_engine(target_model, draft_model, 4, algorithm=Algorithm.REJECTION)
    for reply in run(engine, *requests_of(grammar_of(text))).values():
        jsonschema.validate(json.loads(text.tokenizer.decode(reply.tokens)), SCHEMA)


def test_drafts_leave_no_trace_in_a_guide(text):
    grammar, chance, known = grammar_of(text), random.Random(0), []
    guide, afresh = grammar.start(0), Afresh(grammar)

    def pick(mask):
        return chance.choice([token for token, allowed in enumerate(mask) if allowed])

    while EOS_TOKEN not in known:
        drafts = []
        while len(drafts) < 6 and EOS_TOKEN not in drafts:
            mask = guide.allowed(known, drafts)
            assert mask == afresh.allowed(known, drafts)
            drafts.append(pick(mask))
        assert guide.allowed(known, [0]) is None
        known += drafts[: chance.randrange(len(drafts))]
        known.append(pick(afresh.allowed(known, [])))


def test_the_audit_knows_the_grammar(text, target_model, expected):
    target = make_engine(target_model).target

    def verdict(request):
        scoring = rescore(target, Transcript(request, expected[0].tokens, expected[0].logprobs), 0)
        try:
            while True:
                next(scoring)
        except StopIteration as done:
            return done.value

    request = requests_of(grammar_of(text))[0]
    assert verdict(request) is None
    assert verdict(replace(request, grammar=None))


def test_others_go_on_while_a_grammar_compiles(text, target_model, expected, monkeypatch):
    engine = make_engine(target_model)
    with monkeypatch.context() as patch:
        patch.setattr(LarkGuide, "is_ready", lambda *_: False)
        received = start(engine, requests_of(grammar_of(text))[0], make_request(9))
        advance(engine, received, rounds=30)
        assert [*received] == [9] and received[9].finish
    assert finish(engine, received)[0] == expected[0]


def test_a_grammar_that_gives_up_ends_its_own_request_alone(text, target_model):
    costly = {"type": "string", "pattern": "^" + "a?" * 30_000 + "$"}
    engine = make_engine(target_model, "ngram", 3)
    received = run(engine, requests_of(grammar_of(text, costly))[0], make_request(9))
    assert (received[0].finish, received[9].finish) == (Finish.DEAD_END, Finish.LENGTH)
