"""What an endpoint's /metrics says that it did during a block. Ours and vLLM's are understood."""

from collections import defaultdict
from math import isfinite

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from specrelease_evidence.evaluation.client import ModelServer, get

Counters = dict[str, float]

# A key may take its parts from the series' labels.
_KEYS = {
    "specrelease_eligible_drafts_total": "{result}:{depth}",
    "specrelease_output_tokens_total": "tokens",
    "specrelease_preemptions_total": "preemptions",
    "specrelease_prompt_tokens_total": "prompt",
    "specrelease_reused_tokens_total": "reused",
    "specrelease_round_duration_seconds_sum": "roundSeconds",
    "specrelease_rounds_total": "rounds:{depth}",
    "specrelease_target_rows_total": "rows",
    "vllm:generation_tokens_total": "tokens",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prefix_cache_hits_total": "reused",
    "vllm:prefix_cache_queries_total": "prompt",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "position:{position}",
    "vllm:spec_decode_num_drafts_total": "proposals",
}


async def scrape(session: aiohttp.ClientSession, endpoint: ModelServer) -> Counters | None:
    try:
        return parse(await get(session, endpoint.base.parent / "metrics")) or None
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError):
        return None


def parse(text: str) -> Counters:
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(tuple(_KEYS)))
    counters: Counters = defaultdict(float)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name in _KEYS and isfinite(sample.value):
                counters[_KEYS[sample.name].format_map(sample.labels)] += sample.value
    return dict(counters)


def increase(before: Counters | None, after: Counters | None) -> Counters | None:
    """Nothing if a counter fell, as after a restart or behind a load balancer."""
    if before is None or after is None:
        return None
    changes = {key: after.get(key, 0) - before.get(key, 0) for key in before | after}
    return changes if min(changes.values()) >= 0 else None


def by_depth(counters: Counters, name: str) -> dict[int, int]:
    parts = ((*key.partition(":"), value) for key, value in counters.items())
    return dict(
        sorted((int(at), round(n)) for it, _, at, n in parts if it == name and at.isdecimal())
    )


def acceptance(counters: Counters) -> list[tuple[int, int, int]]:
    """(depth, accepted, eligible), where a draft is eligible if all before it were accepted."""
    if positions := by_depth(counters, "position"):
        # vLLM does not count short proposals, so a draft that was never made reads as rejected.
        reached = {-1: round(counters.get("proposals", 0))} | positions
        rows = [(at + 1, count, reached.get(at - 1, 0)) for at, count in positions.items()]
    else:
        accepted, rejected = by_depth(counters, "accepted"), by_depth(counters, "rejected")
        rows = [
            (depth, accepted.get(depth, 0), accepted.get(depth, 0) + rejected.get(depth, 0))
            for depth in sorted(accepted | rejected)
        ]
    return [row for row in rows if row[2]]
