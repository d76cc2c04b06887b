"""TensorRT-LLM, from its `commands/serve.py`, `llmapi/llm_args.py` and `metrics/collector.py`."""

import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

from specrelease_api.bundle import Bundle, Method
from specrelease_api.engines.driver import SET, Drafts, Driver, Findings, commit_of, flags
from specrelease_api.pod import DRAFT_FOLDER, ENGINE_HOST, ENGINE_PORT

_KEY = f"{SET}.speculative-config"
_LOOSER = ("use-relaxed-acceptance", "relaxed-", "greedy-sampling", "posterior-threshold")


class TensorrtLlm(Driver):
    """Write what `--config` would hold as `--set PATH=VALUE`, with `speculative_config.KEY` in
    `proposer.args`. Another image must have that flag. Relaxed acceptance is refused as lossy.
    `minConfidence` and `kvCacheTokens` are refused too.

    `ngram` is its suffix automaton, since its `NGram` is deprecated and shares text between
    clients. It takes no commit for a proposer's model, so the pod fetches the sealed one. It takes
    one model name, so the agent answers to the others.
    """

    version = "1.4.0rc4"
    image = f"nvcr.io/nvidia/tensorrt-llm/release:{version}"
    command = ("trtllm-serve", "serve")
    # Above 0, it accepts drafts unverified.
    env: ClassVar = {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "0"}
    # Its NGram is deprecated, and would draft one client's text for another.
    methods: ClassVar = {
        Method.NGRAM: "SA",
        Method.DRAFT: "Draft_Target",
        Method.EAGLE3: "Eagle3",
        Method.MTP: "MTP",
        "pard": "PARD",
        "dflash": "DFlash",
    }
    owned: ClassVar = {
        f"--tokenizer {SET}.tokenizer": "target.model",
        f"--hf-revision --revision {SET}.revision {SET}.tokenizer-revision": "target.revision",
        f"{SET}.dtype": "target.dtype",
        f"--tensor-parallel-size --tp-size {SET}.tensor-parallel-size": "runtime.topology",
        f"--pipeline-parallel-size --pp-size {SET}.pipeline-parallel-size": "runtime.topology",
        f"--moe-expert-parallel-size --ep-size {SET}.moe-expert-parallel-size": "runtime.topology",
        f"--max-batch-size {SET}.max-batch-size": "runtime.maxBatch",
        f"--max-seq-len {SET}.max-seq-len": "runtime.maxContext",
        f"{_KEY} {_KEY}.decoding-type": "proposer.method",
        f"{_KEY}.speculative-model {_KEY}.speculative-model-dir": "proposer.model",
        f"{_KEY}.max-draft-len {_KEY}.draft-len-schedule": "proposer.maxDepth",
        "--served-model-name": "spec.service.servedModelNames",
        "--host --port --grpc": "the pod",
        "--config --extra-llm-api-options": "the bundle",
        f"{SET}.return-perf-metrics {SET}.enable-iter-perf-stats": "the bundle",
    }
    speculative = (f"{_KEY}.",)
    abbreviates = False
    metrics_path = "/prometheus/metrics"
    has_one_name = True
    reads_buckets = False
    pins_drafts = False

    def target_arguments(self, bundle: Bundle, names: Sequence[str]) -> list[str]:
        target, runtime = bundle.target, bundle.runtime
        values = {
            "--served_model_name": names[0],
            "--host": ENGINE_HOST,
            "--port": ENGINE_PORT,
            "--hf_revision": commit_of(target),
            "--tp_size": runtime.topology.tp,
            "--pp_size": runtime.topology.pp,
            "--ep_size": runtime.topology.ep if runtime.topology.ep > 1 else None,
            "--max_batch_size": runtime.max_batch,
            "--max_seq_len": runtime.max_context,
        }
        metered = _set("", return_perf_metrics=True, enable_iter_perf_stats=True)
        rest = _set("", tokenizer_revision=commit_of(target), dtype=target.dtype)
        return [target.model, *flags(values), *metered, *rest]

    def proposer_arguments(self, bundle: Bundle) -> list[str]:
        proposer = bundle.proposer
        ours = _set(
            "speculative_config.",
            decoding_type=self.methods.get(proposer.method, proposer.method),
            speculative_model=proposer.model and DRAFT_FOLDER,
            max_draft_len=proposer.max_depth,
        )
        return [*ours, *(proposer.args or ())]

    def unsupported(self, bundle: Bundle) -> Findings:
        if bundle.proposer.min_confidence is not None:
            yield "proposer.minConfidence", "TensorRT-LLM has no confidence floor"
        if bundle.runtime.kv_cache_tokens:
            yield "runtime.kvCacheTokens", "TensorRT-LLM has kv_cache_config: use runtime.args"

    def lossy(self, flag: str, value: str) -> bool:
        return flag.removeprefix(f"{_KEY}.").startswith(_LOOSER)

    def drafts_in_metrics(self, totals: Mapping[str, float], bundle: Bundle) -> Drafts:
        return Drafts(
            int(totals.get("trtllm_spec_decode_num_draft_tokens_total", 0)),
            int(totals.get("trtllm_spec_decode_num_accepted_tokens_total", 0)),
        )


def _set(prefix: str, **values: object) -> list[str]:
    """It reads each value as YAML, in which a bare commit could be a number."""
    given = {key: json.dumps(value) for key, value in values.items() if value is not None}
    return [word for key, value in given.items() for word in (SET, f"{prefix}{key}={value}")]
