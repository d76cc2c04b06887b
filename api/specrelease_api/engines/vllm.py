"""vLLM, from its `engine/arg_utils.py`, `config/speculative.py` and `v1/spec_decode/metrics.py`."""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar

from specrelease_api.adapters import Adapter
from specrelease_api.bundle import Bundle, Method
from specrelease_api.engines.driver import (
    Drafts,
    Driver,
    Findings,
    commit_of,
    depths_of,
    flags,
    settings,
)
from specrelease_api.pod import ENGINE_HOST, ENGINE_PORT
from specrelease_api.wire import Json

_KEY = "--speculative-config."
RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
MODULE = "vllm.entrypoints.openai.api_server"
_DATA_PARALLEL = ("--data-parallel-size", "-dp")
_SHIM = "specrelease_pod.shim.vllm"
_TABLE = "num_speculative_tokens_per_batch_size"
_DEFAULT_MAX_BATCHES = (128, 256, 1024)  # By the device.


class Vllm(Driver):
    """In `proposer.args`, write `--speculative-config.KEY=VALUE`, with more dots for nested keys.
    The rejection methods `synthetic` and `fly` are refused as lossy. `topology.ep` is 1, or `tp`
    times `--data-parallel-size`. `minConfidence` and `kvCacheTokens` are refused.

    If `runtime.command` starts `python -m vllm.entrypoints.openai.api_server`, end it with
    `--model`. Drafts are read from the metrics `vllm:spec_decode_num_*`.
    """

    version = "0.35.0"
    image = f"vllm/vllm-openai:v{version}"
    command = ("vllm", "serve")
    methods: ClassVar = {
        Method.NGRAM: "ngram",
        Method.DRAFT: "draft_model",
        Method.EAGLE: "eagle",
        Method.EAGLE3: "eagle3",
        Method.MTP: "mtp",
    }
    other_methods = ("suffix", "ngram_gpu", "dflash", "dfly", "dspark", r"\w+_mtp")
    adapter_flag = "--lora-modules"
    adapter_routes = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
    owned: ClassVar = {
        "--model --tokenizer --hf-config-path": "target.model",
        "--revision --tokenizer-revision": "target.revision",
        "--dtype": "target.dtype",
        "--tensor-parallel-size -tp --pipeline-parallel-size -pp": "runtime.topology",
        "--enable-expert-parallel --no-enable-expert-parallel -ep": "runtime.topology",
        "--max-num-seqs": "runtime.maxBatch",
        "--max-model-len": "runtime.maxContext",
        f"--speculative-config -sc --spec-method {_KEY}method": "proposer.method",
        f"--spec-model {_KEY}model": "proposer.model",
        f"{_KEY}revision": "proposer.revision",
        f"--spec-tokens {_KEY}num-speculative-tokens": "proposer.maxDepth",
        f"{_KEY}num-speculative-tokens-per-batch-size": "proposer.maxDepth",
        "--served-model-name": "spec.service.servedModelNames",
        "--host --port --uds --root-path --ssl-keyfile --ssl-certfile --headless": "the pod",
        "--api-key": "the variable VLLM_API_KEY",
        "--config --disable-log-stats": "the bundle",
    }
    secret: ClassVar = {
        "--api-key": "VLLM_API_KEY",
        "--hf-token": "HF_TOKEN",
    }
    shim = ("--scheduler-cls", f"{_SHIM}.scheduler", "--worker-extension-cls", f"{_SHIM}.Worker")
    shim_complaints = (
        r"unrecognized arguments:.* --(scheduler|worker-extension)-cls.*",
        rf"{_TABLE}\s+(Unexpected keyword argument|Extra inputs are not permitted)",
        rf"(unexpected keyword argument '|Value error, [^[\n]*){_TABLE}[^[\n]*",
        r"No module named 'specrelease_pod[\w.]*'",
    )
    not_live: ClassVar = {
        "--scheduler-cls": "replaces the scheduler, through which K is set",
        "--worker-cls": "replaces the worker, in which the proposer is skipped at K=0",
        "--worker-extension-cls": "takes the worker's only extension, which skips the proposer",
        "--data-parallel-size -dp --data-parallel-size-local -dpl": (
            "runs several schedulers, which can deadlock if they disagree on K"
        ),
    }
    group: ClassVar = {
        "--nnodes -n": "{nodes}",
        "--node-rank -r": "{rank}",
        "--master-addr": "{leader}",
    }
    worker_flags = ("--headless",)
    speculative = (_KEY,)
    key_variable = "VLLM_API_KEY"

    def target_arguments(self, bundle: Bundle, names: Sequence[str]) -> list[str]:
        target, runtime = bundle.target, bundle.runtime
        values = {
            "--host": ENGINE_HOST,
            "--port": ENGINE_PORT,
            "--revision": commit_of(target),
            "--tokenizer-revision": commit_of(target),
            "--dtype": target.dtype,
            "--tensor-parallel-size": runtime.topology.tp,
            "--pipeline-parallel-size": runtime.topology.pp,
            "--max-num-seqs": runtime.max_batch,
            "--max-model-len": runtime.max_context,
        }
        experts = ["--enable-expert-parallel"] if runtime.topology.ep > 1 else []
        words = [target.model, "--served-model-name", *names, *experts, *flags(values)]
        if bundle.adapters:
            modules = [_module(*it) for it in bundle.adapters.in_pod()]
            words += ["--enable-lora", *([self.adapter_flag, *modules] if modules else [])]
        return words

    def variables(self, bundle: Bundle, *, speculative: bool) -> Mapping[str, str]:
        loads = bundle.adapters and bundle.adapters.allow_loading
        return {**self.env, RUNTIME_LORA_VARIABLE: "1"} if loads else self.env

    def data_parallel(self, bundle: Bundle) -> int:
        local = _count(bundle, "--data-parallel-size-local", "-dpl")
        whole = _count(bundle, *_DATA_PARALLEL) or 1
        return whole if bundle.runtime.topology.nodes else local or whole

    def proposer_arguments(self, bundle: Bundle) -> list[str]:
        return self._speculative_config(bundle, plain_batches=())

    def shim_arguments(self, bundle: Bundle) -> list[str]:
        """CUDA graphs are captured for each depth in the table, up to its widest batch. So K=0
        takes the widest of all. The shim, and not this table, then decides each step."""
        most = bundle.runtime.max_batch
        widest = {most} - {1} if most else _DEFAULT_MAX_BATCHES
        return [*self._speculative_config(bundle, widest), *self.shim]

    def _speculative_config(self, bundle: Bundle, plain_batches: Collection[int]) -> list[str]:
        proposer = bundle.proposer
        config = nested(settings(proposer.args or ())) | {
            "method": self.methods.get(proposer.method, proposer.method),
            "model": proposer.model,
            "revision": commit_of(proposer),
            "num_speculative_tokens": proposer.max_depth,
            _TABLE: _table(depths_of(bundle), plain_batches),
        }
        given = {key: value for key, value in config.items() if value is not None}
        return ["--speculative-config", json.dumps(given)]

    def unsupported(self, bundle: Bundle) -> Findings:
        topology = bundle.runtime.topology
        ranks = topology.tp * (_count(bundle, *_DATA_PARALLEL) or 1)
        if topology.ep not in (1, topology.tp, ranks):
            why = "vLLM splits experts over tp times the data-parallel size"
            yield "runtime.topology.ep", f"{why}: set ep to 1 or to {ranks}"
        command = " ".join(bundle.runtime.command or ())
        if MODULE in command and "--model" not in command.partition(MODULE)[2]:
            yield "runtime.command", "that module ignores a bare model: put --model after its name"
        if bundle.runtime.kv_cache_tokens:
            yield "runtime.kvCacheTokens", "vLLM sizes its cache in bytes: use runtime.args"
        if bundle.proposer.min_confidence is not None:
            yield "proposer.minConfidence", "vLLM has no confidence floor"

    def lossy(self, flag: str, value: str) -> bool:
        key = flag.partition(".")[2]
        if key == "rejection-sample-method":
            return _parsed(value) not in ("standard", "block")
        return key.startswith(("synthetic-", "fly-"))

    def drafts_in_metrics(self, totals: Mapping[str, float], bundle: Bundle) -> Drafts:
        return Drafts(
            int(totals.get("vllm:spec_decode_num_draft_tokens_total", 0)),
            int(totals.get("vllm:spec_decode_num_accepted_tokens_total", 0)),
        )


def _module(adapter: Adapter, folder: str) -> str:
    """The short form has no place for a parent, and vLLM splits it at these signs."""
    if not (adapter.parent or "," in folder or "=" in folder):
        return f"{adapter.name}={folder}"
    return json.dumps({"name": adapter.name, "path": folder, "base_model_name": adapter.parent})


def _count(bundle: Bundle, *names: str) -> int | None:
    given = [value for flag, value in settings(bundle.runtime.args or ()) if flag in names]
    return int(given[-1]) if given and given[-1].isdecimal() and len(given[-1]) < 9 else None


def _table(depths: Sequence[int], plain_batches: Collection[int]) -> list[list[int]] | None:
    """Rows of the first batch, the last and their depth. The last row holds from there."""
    if len(depths) == 1 and not plain_batches:
        return None

    def depth(batch: int) -> int:
        return 0 if batch in plain_batches else depths[min(batch, len(depths)) - 1]

    batches = range(1, max([len(depths), *plain_batches]) + 2)
    rows = ((k, list(run)) for k, run in itertools.groupby(batches, depth))
    return [[run[0], run[-1], k] for k, run in rows]


def nested(dotted_flags: Iterable[tuple[str, str]]) -> Json:
    """As vLLM reads them: each further dot opens an object, and the later value stands."""
    config: Json = {}
    for flag, value in dotted_flags:
        *parents, key = flag.partition(".")[2].replace("-", "_").split(".")
        inner = config
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[key] = _parsed(value)
    return config


def _parsed(value: str) -> object:
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
