"""Counts the requests whose reply speculation, batching, preemption and rollback leave unchanged.

    python -m hack.benchmarks.exactness questions.jsonl

The file is Spec-Bench's: JSON Lines, each with a list of `turns`. The baseline answers each first
turn alone at K=0. Every other arm starts from an empty cache, and must give the same tokens, text,
log-probabilities, finish reason and token counts, bit for bit. The exit status says if all did.
The arms under a schema have a baseline of their own.

K is drawn from 0 to 8 in each round. A quarter of the requests are greedy and the rest sampled,
with filters, penalties and stop strings among them.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from hack.support.heads import trained_head
from hack.support.hub import fetch
from specrelease_api.ladder import LADDER, Rung
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.settings import Prefill, Settings
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import place_target
from specrelease_runtime.grammar import LarkGrammar
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.eagle3 import Eagle3Proposer, Head
from specrelease_runtime.proposers.ngram import NgramProposer
from specrelease_runtime.server.choice import Choice
from specrelease_runtime.server.schemas import json_rule, source_of
from specrelease_runtime.server.text import Text

MAX_DEPTH = 8
SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.7),
    Sampling(temperature=1.0, top_p=0.9, top_k=50, min_p=0.02),
    Sampling(temperature=0.8, frequency_penalty=0.3, repetition_penalty=1.1, min_tokens=8),
)
STOPS = ((), (), (), (), (". ", " of the"))
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 20},
        "words": {"type": "array", "items": {"type": ["string", "integer"]}, "maxItems": 2},
        "hard": {"type": "boolean"},
    },
    "required": ["topic", "hard"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Arm:
    name: str
    proposer: str
    batch: int
    turbulent: bool = False
    """Requests are preempted, and the ladder moves, at random rounds."""
    schema: bool = False


ARMS = (
    Arm("K=0, alone", "none", batch=1),
    Arm("n-gram, batch of 8", "ngram", batch=8),
    Arm("draft, batch of 8", "draft", batch=8),
    Arm("EAGLE-3, batch of 8", "eagle3", batch=8),
    Arm("n-gram, preempted and rolled back", "ngram", batch=3, turbulent=True),
    Arm("draft, preempted and rolled back", "draft", batch=5, turbulent=True),
    Arm("EAGLE-3, preempted and rolled back", "eagle3", batch=4, turbulent=True),
    Arm("under a schema, K=0, alone", "none", batch=1, schema=True),
    Arm("under a schema, n-gram", "ngram", batch=3, turbulent=True, schema=True),
    Arm("under a schema, draft", "draft", batch=5, turbulent=True, schema=True),
    Arm("under a schema, EAGLE-3", "eagle3", batch=4, turbulent=True, schema=True),
)


@dataclass
class Reply:
    choice: Choice = field(compare=False)
    text: str = ""
    scored: tuple = ()
    ending: tuple = ()


def read_requests(arguments, text):
    lines = arguments.prompts.read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line)["turns"][0] for line in lines if line.strip()]
    requests = []
    for id_, question in enumerate(questions[:: arguments.every]):
        message = {"role": "user", "content": question[: arguments.characters or None]}
        prompt = tuple(text.encode(text.template.render([message], {}), add_special_tokens=False))
        sampling = replace(SAMPLINGS[id_ % len(SAMPLINGS)], seed=id_, logprobs=3)
        requests.append(Request(id_, prompt, arguments.tokens, sampling, text.stop_tokens))
    return requests


def under_schema(requests, text):
    rules = source_of("", f"start: {json_rule('', SCHEMA, strict=True)}")
    grammar = LarkGrammar(text.for_grammars, rules)
    return [
        replace(it, sampling=replace(it.sampling, min_tokens=0), grammar=grammar) for it in requests
    ]


def answer(arm, requests, text, model, draft, head):
    context = max(len(it.prompt) + it.max_tokens for it in requests)
    settings = Settings(
        text.vocabulary, MAX_DEPTH, max_batch=arm.batch, kv_tokens=(arm.batch + 1) * context
    )
    if arm.proposer == "eagle3":
        settings = replace(settings, prefill=Prefill.PROMPTS)
    engine = Engine(target := place_target(model, settings), Fixed(0))
    loaders = {
        "ngram": NgramProposer,
        "draft": lambda: DraftProposer(draft, target),
        "eagle3": lambda: Eagle3Proposer(Head(head, target), target),
    }
    ladder, goal = Ladder(engine, loaders.get(arm.proposer, lambda: None)), Rung.ENABLED
    chance, counts, replies = random.Random(arm.name), Counter(), {}
    for request in requests:
        engine.add(request)
        stops = STOPS[request.id % len(STOPS)]
        replies[request.id] = Reply(Choice(0, text.tokenizer, stops, request.sampling.min_tokens))

    while len(engine.scheduler):
        if arm.turbulent:
            goal = disturb(engine, goal, chance, counts)
        while ladder.step_toward(goal):
            pass
        engine.policy.depth = chance.randint(0, MAX_DEPTH)
        round_ = engine.step(PermitMode.ON if ladder.rung is Rung.ENABLED else PermitMode.OFF)
        counts["failed rounds"] += round_.failure is not None
        for output in round_.outputs:
            reply = replies[output.request_id]
            delta = reply.choice.add(output)
            reply.text, reply.scored = reply.text + delta.text, reply.scored + delta.scored
            if delta.finish:
                reply.ending = delta.finish, reply.choice.tokens
                engine.cancel(output.request_id)
    engine.target.pool.check([])
    counts["preemptions"] = engine.scheduler.preemptions
    for name in ("tokens", "accepted", "rejected"):
        counts[name] = sum(getattr(reply.choice, name) for reply in replies.values())
    return replies, counts


def disturb(engine, goal, chance, counts):
    """Maybe preempt a request, and return the rung to go to."""
    decoding = [ledger for ledger in engine.scheduler if ledger.generated and ledger.table.pages]
    if decoding and chance.random() < 0.08:
        engine.scheduler.preempt(chance.choice(decoding))
    if goal is not Rung.ENABLED:
        return Rung.ENABLED if chance.random() < 0.4 else goal
    if chance.random() < 0.04:
        counts["rollbacks"] += 1
        return chance.choice(LADDER[1:-1])
    return goal


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--head", type=Path, help="EAGLE-3; unset, one is trained and cached")
    parser.add_argument("--every", type=int, default=5, help="take every Nth prompt")
    parser.add_argument("--characters", type=int, default=160, help="cut prompts here; 0 for never")
    parser.add_argument("--tokens", type=int, default=24, help="the most in each reply")
    arguments = parser.parse_args()

    folder = fetch(arguments.target)
    text, model = Text(folder), load_model(folder)
    draft = load_model(fetch(arguments.draft), kernels=model.kernels)
    head = arguments.head or trained_head(arguments.target)
    requests = read_requests(arguments, text)
    longest = max(len(request.prompt) for request in requests)
    print(f"{len(requests)} prompts of up to {longest} tokens, on {model.kernels.hardware_class}")
    expected, exact = None, True
    for arm in ARMS:
        started = time.monotonic()
        asked = under_schema(requests, text) if arm.schema else requests
        replies, counts = answer(arm, asked, text, model, draft, head)
        if is_baseline := arm.proposer == "none":
            expected = replies
        equal = sum(replies[id_] == reply for id_, reply in expected.items())
        exact &= equal == len(requests) and not counts["failed rounds"]
        exact &= is_baseline or counts["accepted"] > 0
        if is_baseline:
            counts.update(reply.ending[0].value for reply in replies.values())
        verdict = "baseline" if is_baseline else f"{equal}/{len(requests)} equal"
        details = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        print(f"{arm.name}: {verdict}; {details}; {time.monotonic() - started:.0f} s", flush=True)
    sys.exit(not exact)


if __name__ == "__main__":
    main()
