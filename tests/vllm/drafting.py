"""Run by vLLM's own Python: what it drafts after which tokens, as JSON in a file."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(target, head, prompts, out):
    llm = LLM(
        target,
        speculative_config={"method": "eagle3", "model": head, "num_speculative_tokens": 4},
        dtype="float32",
        max_model_len=256,
        enforce_eager=True,
        async_scheduling=False,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=200 << 20,
    )
    scheduler, drafted = llm.llm_engine.engine_core.engine_core.scheduler, []
    update = scheduler.update_draft_token_ids

    def spy(drafts):
        for id_, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
            if request := scheduler.requests.get(id_):
                drafted.append((list(request.all_token_ids), tokens))
        update(drafts)

    scheduler.update_draft_token_ids = spy
    asked = [{"prompt_token_ids": it} for it in json.loads(prompts)]
    llm.generate(asked, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    Path(out).write_text(json.dumps(drafted))


if __name__ == "__main__":
    main(*sys.argv[1:])
