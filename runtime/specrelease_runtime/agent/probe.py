"""Certification's part in the pod: greedy answers, which the operator compares between pods."""

import time

from specrelease_api.agent import Probe
from specrelease_api.bundle import abbreviate, digest_of
from specrelease_runtime.agent.engine import Engine

_TOKENS = 12
# A text to repeat has few near ties for rounding to tip, and gives any proposer something to do.
_TEXTS = (
    "The harbour lights come on at dusk, and the last boat ties up an hour later.",
    "Fold the paper twice, cut along the dotted line, and open it out again.",
    "for index, row in enumerate(rows): totals[row.key] += row.amount * weights[index]",
    "Platform nine is closed today, so all northbound trains leave from platform four.",
    "In 1887 the mill had 42 looms, 310 workers and a wheel of 6.5 metres.",
    "Water the seedlings every morning, and move them outside after the last frost.",
    '{"order": 5521, "items": ["lamp", "cable", "switch"], "paid": true, "city": "Turku"}',
    "Der Schlüssel liegt unter dem blauen Topf neben der hinteren Gartentür.",
)


async def probe(engine: Engine) -> Probe:
    before, began = engine.drafts(await engine.metrics()), time.monotonic()
    answers: list[str | None] = []
    tokens = 0
    for text in _TEXTS:
        request = {"prompt": f"{text}\n" * 3, "max_tokens": _TOKENS, "temperature": 0}
        reply, document = await engine.ask("/v1/completions", request)
        texts = [choice.get("text") for choice in document.get("choices") or ()]
        answered = reply.served and texts
        answers.append(abbreviate(digest_of(texts)) if answered else None)
        tokens += reply.tokens
    seconds, after = time.monotonic() - began, engine.drafts(await engine.metrics())
    return Probe(
        answers=tuple(answers),
        tokens_per_second=round(tokens / seconds, 2),
        proposed=max(after.proposed - before.proposed, 0),
        accepted=max(after.accepted - before.accepted, 0),
    )
