"""Certification's part in the pod: greedy answers, to compare with and without speculation."""

import asyncio

from specrelease_api.agent import Probe
from specrelease_api.bundle import abbreviate, digest_of
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.replies import Reply, choices_in

_TOKENS = 12
_PAUSES = (0, 0.25, 1.0)
"""Before each try of one request."""
# A text to repeat has few near ties for rounding to tip, and gives any proposer something to do.
TEXTS = (
    "The harbour lights come on at dusk, and the last boat ties up an hour later.",
    "Fold the paper twice, cut along the dotted line, and open it out again.",
    "for index, row in enumerate(rows): totals[row.key] += row.amount * weights[index]",
    "Platform nine is closed today, so all northbound trains leave from platform four.",
    "In 1887 the mill had 42 looms, 310 workers and a wheel of 6.5 metres.",
    "Water the seedlings every morning, and move them outside after the last frost.",
    '{"order": 5521, "items": ["lamp", "cable", "switch"], "paid": true, "city": "Turku"}',
    "Der Schlüssel liegt unter dem blauen Topf neben der hinteren Gartentür.",
)


async def probe(engine: StockEngine) -> Probe:
    before = engine.drafts(await engine.metrics())
    results = [await answer(engine, text) for text in TEXTS]
    after = engine.drafts(await engine.metrics())
    replies = [reply for reply, text in results if text]
    tokens, seconds = sum(it.tokens for it in replies), sum(it.ended - it.arrived for it in replies)
    return Probe(
        answers=tuple(text for _, text in results),
        tokens_per_second=round(tokens / seconds, 2) if seconds > 0 else 0,
        proposed=max(after.proposed - before.proposed, 0),
        accepted=max(after.accepted - before.accepted, 0),
    )


async def answer(engine: StockEngine, text: str, tokens: int = _TOKENS) -> tuple[Reply, str | None]:
    request = {"prompt": f"{text}\n" * 3, "max_tokens": tokens, "temperature": 0}
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        reply, document = await engine.ask("/v1/completions", request)
        if reply.served and (texts := [choice.get("text") for choice in choices_in(document)]):
            return reply, abbreviate(digest_of(texts))
    return reply, None
