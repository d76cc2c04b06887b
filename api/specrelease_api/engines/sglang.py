"""SGLang, from its `srt/arg_groups/` and `srt/observability/metrics_collector.py`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from specrelease_api.bundle import Bundle, Method
from specrelease_api.engines.driver import Drafts, Driver, Findings, commit_of, flags
from specrelease_api.pod import ENGINE_HOST, ENGINE_PORT

_THRESHOLDS = ("--speculative-accept-threshold-single", "--speculative-accept-threshold-acc")
_SPECULATIVE_CAP = 48
"""The cap on running requests that it takes by itself, but only where it speculates."""


class Sglang(Driver):
    """A model drafts a chain, and `--speculative-num-draft-tokens` is `maxDepth` plus one. With no
    `maxBatch`, both kinds of pod get the 48 that SGLang takes when it speculates. A draft or head
    whose context is shorter than the target's is run at the target's. `minConfidence` is refused,
    and so are acceptance thresholds other than 1, as lossy.

    It takes one model name, so the agent lists the others and sends their requests under the first.
    Drafts are worked out from its counters of verify calls, tokens and requests.
    """

    version = "1.0.1"
    image = f"lmsysorg/sglang:v{version}"
    command = ("sglang", "serve")
    env: ClassVar = {"SGLANG_SIMULATE_ACC_LEN": "-1"}  # Above 0, it accepts drafts unverified.
    methods: ClassVar = {
        Method.NGRAM: "NGRAM",
        Method.DRAFT: "STANDALONE",
        Method.EAGLE: "EAGLE",
        Method.EAGLE3: "EAGLE3",
        Method.MTP: "NEXTN",
    }
    other_methods = ("dflash", "dfly", "dspark", "frozen_kv_mtp", "uno")
    adapter_flag = "--lora-paths"
    adapter_routes = ("/load_lora_adapter", "/unload_lora_adapter")
    owned: ClassVar = {
        "--model-path --model --tokenizer-path": "target.model",
        "--revision": "target.revision",
        "--dtype": "target.dtype",
        "--tp-size --tensor-parallel-size --pp-size --pipeline-parallel-size": "runtime.topology",
        "--ep-size --expert-parallel-size --ep": "runtime.topology",
        "--max-running-requests": "runtime.maxBatch",
        "--context-length": "runtime.maxContext",
        "--max-total-tokens": "runtime.kvCacheTokens",
        "--speculative-algorithm": "proposer.method",
        "--speculative-draft-model-path --speculative-draft-model": "proposer.model",
        "--speculative-draft-model-revision": "proposer.revision",
        "--speculative-num-steps --speculative-num-draft-tokens": "proposer.maxDepth",
        "--speculative-eagle-topk --speculative-adaptive": "proposer.maxDepth",
        "--served-model-name": "spec.service.servedModelNames",
        "--host --port --ssl-keyfile --ssl-certfile": "the pod",
        "--api-key": "the variable SPECRELEASE_API_KEY",
        "--config --enable-metrics": "the bundle",
    }
    secret: ClassVar = {
        "--api-key --admin-api-key": "SPECRELEASE_API_KEY",
    }
    group: ClassVar = {
        "--nnodes": "{nodes}",
        "--node-rank": "{rank}",
        "--dist-init-addr --nccl-init-addr": "{leader}:20000",
    }
    speculative = ("--speculative-", "--no-speculative-", "--enable-multi-layer-eagle")
    has_one_name = True

    def target_arguments(self, bundle: Bundle, names: Sequence[str]) -> list[str]:
        target, runtime = bundle.target, bundle.runtime
        is_capped = bundle.speculates and not runtime.is_first_generation
        values = {
            "--model-path": target.model,
            "--served-model-name": names[0],
            "--host": ENGINE_HOST,
            "--port": ENGINE_PORT,
            "--revision": commit_of(target),
            "--dtype": target.dtype,
            "--tp-size": runtime.topology.tp,
            "--pp-size": runtime.topology.pp,
            "--ep-size": runtime.topology.ep,
            "--max-running-requests": runtime.max_batch
            or (_SPECULATIVE_CAP if is_capped else None),
            "--context-length": runtime.max_context,
            "--max-total-tokens": runtime.kv_cache_tokens,
        }
        words = [*flags(values), "--enable-metrics"]
        if bundle.adapters:
            paths = [f"{it.name}={folder}" for it, folder in bundle.adapters.in_pod()]
            words += ["--enable-lora", *([self.adapter_flag, *paths] if paths else [])]
        return words

    def proposer_arguments(self, bundle: Bundle) -> list[str]:
        proposer = bundle.proposer
        values = {
            "--speculative-algorithm": self.methods.get(proposer.method, proposer.method.upper()),
            "--speculative-draft-model-path": proposer.model,
            "--speculative-draft-model-revision": commit_of(proposer),
            "--speculative-num-draft-tokens": proposer.max_depth + 1,  # With the frontier token.
        }
        if proposer.method in self.methods and proposer.method is not Method.NGRAM:
            values |= {"--speculative-num-steps": proposer.max_depth, "--speculative-eagle-topk": 1}
        return [*flags(values), *(proposer.args or ())]

    def unsupported(self, bundle: Bundle) -> Findings:
        if bundle.proposer.min_confidence is not None:
            yield "proposer.minConfidence", "SGLang has no confidence floor"

    def variables(self, bundle: Bundle, *, speculative: bool) -> Mapping[str, str]:
        if bundle.runtime.is_first_generation:
            return self.env
        # Or /health would wait for a token, behind every prompt in the queue.
        ours = {**self.env, "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        if speculative and bundle.proposer.model:
            # It gives a draft the target's context, and stops if the draft's own is shorter.
            ours["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        return ours

    def lossy(self, flag: str, value: str) -> bool:
        is_threshold = any(threshold.startswith(flag) for threshold in _THRESHOLDS)
        return is_threshold and value not in ("1", "1.0")

    def drafts_in_metrics(self, totals: Mapping[str, float], bundle: Bundle) -> Drafts:
        """Its acceptance gauges cover one log interval, so this goes by its counters."""
        if not (rounds := int(totals.get("sglang:spec_verify_calls_total", 0))):
            return Drafts()
        tokens = totals.get("sglang:generation_tokens_total", 0)
        first_tokens = totals.get("sglang:num_requests_total", 0)
        accepted = max(int(tokens - first_tokens) - rounds, 0)
        return Drafts(rounds * bundle.proposer.max_depth, accepted)
