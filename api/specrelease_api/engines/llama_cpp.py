"""llama.cpp's server, from its own `--help` and `common/speculative.cpp`."""

from collections.abc import Sequence
from typing import ClassVar

from specrelease_api.bundle import Bundle, Method, Proposer, Target
from specrelease_api.engines.driver import Drafts, Driver, Findings, flags, settings
from specrelease_api.pod import ENGINE_HOST, ENGINE_PORT, MODELS_FOLDER
from specrelease_api.wire import Json, within

CONVERTED_FILE = "model.gguf"
_IMAGE = "ghcr.io/ggml-org/llama.cpp:server"
# The choice of a slot, and the copies of slots in memory, go by the prompt too.
_NO_REUSE = ("--no-cache-prompt", "--slot-prompt-similarity", "0", "--cache-ram", "0")


class LlamaCpp(Driver):
    """A model is the path of a GGUF file, or a folder or repository with `file` naming one. It may
    also be a checkpoint of the Llama architecture with plain RoPE and a tokenizer like GPT-2's or
    SmolLM's, which each pod converts as it starts.

    `topology` takes `tp` or `pp`, as `--split-mode tensor` or `layer`. `--ctx-size` is `maxContext`
    times `maxBatch`. `kvCacheTokens` is refused, and so is `eagle3`, which proposes nothing in this
    version. The other n-gram methods have their own flags for a draft's length. For an adapter,
    give `--lora` in `runtime.args`. Drafts are read from each reply's `timings`.
    """

    version = "9222"
    image = f"{_IMAGE}-b{version}"
    device_images: ClassVar = {
        "nvidia.com/": f"{_IMAGE}-cuda-b{version}",
        "amd.com/": f"{_IMAGE}-rocm-b{version}",
        "gpu.intel.com/": f"{_IMAGE}-intel-b{version}",
    }
    # It takes draft-eagle3 too, but in this version that proposes nothing.
    methods: ClassVar = {
        Method.NGRAM: "ngram-simple",
        Method.DRAFT: "draft-simple",
        Method.MTP: "draft-mtp",
    }
    other_methods = ("ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
    owned: ClassVar = {
        "--model -m --model-url -mu --docker-repo -dr --hf-repo -hf -hfr": "target.model",
        "--models-dir --models-preset --gpt-oss-20b-default --gpt-oss-120b-default": "target.model",
        "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default": "target.model",
        "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default": "target.model",
        "--vision-gemma-4b-default --vision-gemma-12b-default --embd-gemma-default": "target.model",
        "--hf-file -hff": "target.file",
        "--split-mode -sm --tensor-split -ts": "runtime.topology",
        "--parallel -np": "runtime.maxBatch",
        "--ctx-size -c": "runtime.maxContext",
        "--spec-type --spec-default": "proposer.method",
        "--spec-draft-model --model-draft -md": "proposer.model",
        "--spec-draft-hf --hf-repo-draft -hfd -hfrd": "proposer.model",
        "--spec-draft-n-max --spec-ngram-simple-size-m": "proposer.maxDepth",
        "--spec-draft-p-min --draft-p-min": "proposer.minConfidence",
        "--alias -a": "spec.service.servedModelNames",
        "--host --port --api-prefix --ssl-key-file --ssl-cert-file": "the pod",
        "--api-key --api-key-file": "the variable LLAMA_API_KEY",
    }
    secret: ClassVar = {
        "--api-key": "LLAMA_API_KEY",
        "--hf-token -hft": "HF_TOKEN",
    }
    speculative = ("--spec-",)
    abbreviates = False
    key_variable = "LLAMA_API_KEY"
    streams_need_usage = False
    needs_every_device = False
    reads_gguf = True
    reads_buckets = False
    padding_gap = 128

    def target_arguments(self, bundle: Bundle, names: Sequence[str]) -> list[str]:
        runtime, topology = bundle.runtime, bundle.runtime.topology
        values = {
            "--model": gguf_path("target", bundle.target),
            "--alias": ",".join(names),
            "--host": ENGINE_HOST,
            "--port": ENGINE_PORT,
            "--parallel": runtime.max_batch,
            # Slots that are asked for divide the context between them.
            "--ctx-size": runtime.max_context and runtime.max_context * (runtime.max_batch or 1),
        }
        if (devices := topology.tp * topology.pp) > 1:
            mode = "tensor" if topology.tp > 1 else "layer"
            values |= {"--split-mode": mode, "--tensor-split": ",".join("1" * devices)}
        reuses = runtime.is_first_generation or _shares_prefixes(bundle)
        return [*flags(values), "--metrics", *(() if reuses else _NO_REUSE)]

    def proposer_arguments(self, bundle: Bundle) -> list[str]:
        proposer = bundle.proposer
        values = {
            "--spec-type": self.methods.get(proposer.method, proposer.method),
            "--spec-draft-model": proposer.model and gguf_path("draft", proposer),
            "--spec-draft-n-max": proposer.max_depth,
            "--spec-draft-p-min": proposer.min_confidence,
        }
        if proposer.method is Method.NGRAM:
            # It drops a draft that is shorter than the n-gram that it looked up.
            values["--spec-ngram-simple-size-n"] = min(proposer.max_depth, 3)
            values["--spec-ngram-simple-size-m"] = proposer.max_depth
        return [*flags(values), *(proposer.args or ())]

    def unsupported(self, bundle: Bundle) -> Findings:
        topology, proposer = bundle.runtime.topology, bundle.proposer
        if topology.ep > 1 or min(topology.tp, topology.pp) > 1:
            yield "runtime.topology", "llama.cpp splits by tp or by pp, not by both or by ep"
        if bundle.runtime.kv_cache_tokens:
            yield "runtime.kvCacheTokens", "llama.cpp's cache holds maxBatch times maxContext"
        if proposer.method is Method.NGRAM and proposer.min_confidence is not None:
            yield "proposer.minConfidence", "llama.cpp's n-grams have no confidence floor"
        if gguf_file(bundle.target):
            if bundle.target.dtype:
                yield "target.dtype", "a GGUF file has its own precision"
            if bundle.target.quantization != "none":
                yield "target.quantization", "a GGUF file has its own precision"

    def cache_fields(self, bundle: Bundle, salt: str) -> Json | None:
        """It has no salts, and keeps every prompt for whichever request may reuse one."""
        if _shares_prefixes(bundle):
            return None if salt else {}
        return {"cache_prompt": False}

    def drafts_in_reply(self, reply: Json) -> Drafts:
        """Its metrics have nothing on speculation."""
        timings = within(reply, "timings")
        return Drafts(timings.get("draft_n", 0), timings.get("draft_n_accepted", 0))

    def tokens_in_reply(self, reply: Json) -> object:
        return within(reply, "timings").get("predicted_n", super().tokens_in_reply(reply))


def _shares_prefixes(bundle: Bundle) -> bool:
    return "--cache-prompt" in dict(settings(bundle.runtime.args or ()))


def gguf_file(part: Target | Proposer) -> str | None:
    """None for a checkpoint, which a pod converts as it starts."""
    is_file = (model := part.model or "").startswith("/") and model.endswith(".gguf")
    return model.rpartition("/")[2] if is_file else part.file


def gguf_path(role: str, part: Target | Proposer) -> str:
    return f"{MODELS_FOLDER}/{role}/{gguf_file(part) or CONVERTED_FILE}"
