"""From each engine's flags to a bundle's fields: its driver, read backwards."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import ValidationError

from specrelease_api.adapters import Adapter
from specrelease_api.engines import DRIVERS
from specrelease_api.engines.driver import settings
from specrelease_api.engines.vllm import nested
from specrelease_api.wire import Json
from specrelease_cli.errors import CliError
from specrelease_cli.importing.flags import Flags, known
from specrelease_cli.importing.remarks import Remarks

_DTYPES = {"auto": None, "half": "float16", "float": "float32"}


@dataclass
class Reading:
    port: int
    names: list[str]
    target: Json
    runtime: Json
    proposer: Json = field(default_factory=lambda: {"method": "none"})
    lora: list[Json] = field(default_factory=list)


def _vllm(flags: Flags, remarks: Remarks) -> Reading:
    model = flags.take("--model") or known("the model", flags.leading or [""]).pop(0)
    revision = flags.take("--revision")
    _same(flags, remarks, {"--tokenizer": model, "--tokenizer-revision": revision})
    topology = {
        "tp": flags.take_number("--tensor-parallel-size -tp"),
        "pp": flags.take_number("--pipeline-parallel-size -pp"),
    }
    switches = flags.take_all("--enable-expert-parallel -ep --no-enable-expert-parallel")
    if switches and not switches[-1].name.startswith("--no-"):
        sizes = [it.values for it in flags.left if it.name in ("--data-parallel-size", "-dp")]
        copies = Flags(DRIVERS["vllm"], ["--data-parallel-size", *(sizes or [["1"]])[-1]])
        topology["ep"] = (topology["tp"] or 1) * (copies.take_number("--data-parallel-size") or 1)
        if topology["ep"] == 1:
            remarks.note("--enable-expert-parallel", "left out, since there is one device")
    if flags.take_all("--disable-log-stats"):
        remarks.note("--disable-log-stats", "left out, since drafts are read from the metrics")
    return Reading(
        port=flags.take_number("--port") or 8000,
        names=flags.take_list("--served-model-name"),
        target={"model": model, "revision": revision, "dtype": _dtype(flags)},
        runtime={
            "topology": topology,
            "maxBatch": flags.take_number("--max-num-seqs"),
            "maxContext": flags.take_number("--max-model-len"),
        },
        proposer=_vllm_proposer(flags, remarks),
        lora=_adapters(flags, remarks, "--lora-modules"),
    )


def _vllm_proposer(flags: Flags, remarks: Remarks) -> Json:
    name = "--speculative-config"
    config = _object(name, flags.take(f"{name} -sc") or "{}")
    dotted = [it for it in flags.left if it.name.startswith((f"{name}.", "-sc."))]
    flags.left = [it for it in flags.left if it not in dotted]
    if dotted:  # As in vLLM, they replace a whole object.
        config = nested(settings(known(name, [word for it in dotted for word in it.words])))
    config = {key.replace("-", "_"): it for key, it in config.items() if it is not None}
    method = flags.take("--spec-method") or config.pop("method", None)
    model = flags.take("--spec-model --speculative-model") or config.pop("model", None)
    depth = flags.take_number("--spec-tokens --num-speculative-tokens")
    depth = depth or config.pop("num_speculative_tokens", None)
    if not (method or model or config):
        return {"method": "none"}
    if model in ("ngram", "[ngram]"):
        method, model = "ngram", None
    if not (isinstance(method, str) and depth):
        key = "num_speculative_tokens" if isinstance(method, str) else "method"
        raise CliError(f"vLLM works out {key} from the model's files: add it to {name}")
    if config.pop(key := "num_speculative_tokens_per_batch_size", None):
        remarks.lose(key, "write it as controller.schedule, with the policy batch_schedule")
    return {
        "method": _our_name("vllm", method),
        "model": model,
        "revision": config.pop("revision", None),
        "maxDepth": depth,
        "args": [f"{name}.{key}={json.dumps(it)}" for key, it in config.items()],
    }


def _sglang(flags: Flags, remarks: Remarks) -> Reading:
    model = flags.take("--model-path --model") or known("the model", flags.leading or [""]).pop(0)
    _same(flags, remarks, {"--tokenizer-path": model})
    flags.take_all("--enable-metrics")
    reading = Reading(
        port=flags.take_number("--port") or 30000,
        names=flags.take_list("--served-model-name"),
        target={"model": model, "revision": flags.take("--revision"), "dtype": _dtype(flags)},
        runtime={
            "topology": {
                "tp": flags.take_number("--tp-size --tensor-parallel-size"),
                "pp": flags.take_number("--pp-size --pipeline-parallel-size"),
                "ep": flags.take_number("--ep-size --expert-parallel-size --ep"),
            },
            "maxBatch": flags.take_number("--max-running-requests"),
            "maxContext": flags.take_number("--context-length"),
            "kvCacheTokens": flags.take_number("--max-total-tokens"),
        },
        lora=_adapters(flags, remarks, "--lora-paths"),
    )
    if method := flags.take("--speculative-algorithm"):
        steps = flags.take_number("--speculative-num-steps")
        tokens = flags.take_number("--speculative-num-draft-tokens")
        if not (depth := steps or (tokens and tokens - 1)):
            raise CliError("SGLang chooses the depth itself: add --speculative-num-draft-tokens")
        if (flags.take_number("--speculative-eagle-topk") or 1) > 1:
            remarks.lose("--speculative-eagle-topk", "a release drafts a chain, and not a tree")
        reading.proposer = {
            "method": _our_name("sglang", method),
            "model": flags.take("--speculative-draft-model-path --speculative-draft-model"),
            "revision": flags.take("--speculative-draft-model-revision"),
            "maxDepth": depth,
        }
    return reading


def _llama_cpp(flags: Flags, remarks: Remarks) -> Reading:
    model, file = flags.take("--model -m"), flags.take("--hf-file -hff")
    if repository := flags.take("--hf-repo -hf -hfr"):
        if not file:
            raise CliError("llama.cpp chooses a file of --hf-repo itself: name it with --hf-file")
        model = repository.partition(":")[0]
    slots, context = flags.take_number("--parallel -np"), flags.take_number("--ctx-size -c")
    flags.take_all("--metrics")
    reading = Reading(
        port=flags.take_number("--port") or 8080,
        names=[name for it in flags.take_list("--alias -a") for name in it.split(",")],
        target={"model": model, "file": file},
        runtime={"maxBatch": slots, "maxContext": context // (slots or 1) if context else None},
    )
    if not any(it.name in ("--cache-prompt", "--no-cache-prompt") for it in flags.left):
        remarks.note("the prompt cache", "off, unless you add --cache-prompt to runtime.args")
    draft = flags.take("--spec-draft-model --model-draft -md")
    if (method := flags.take("--spec-type") or (draft and "draft")) not in (None, "none"):
        depth = flags.take_number("--spec-draft-n-max --draft-max --draft --draft-n")
        floor = flags.take("--spec-draft-p-min --draft-p-min")
        if not (depth := flags.take_number("--spec-ngram-simple-size-m") or depth):
            raise CliError("llama.cpp's default depth differs by version: add --spec-draft-n-max")
        reading.proposer = {
            "method": _our_name("llama.cpp", method or ""),
            "model": draft,
            "maxDepth": depth,
            "minConfidence": floor and _parsed(floor),
        }
    return reading


READERS: dict[str, Callable[[Flags, Remarks], Reading]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "llama.cpp": _llama_cpp,
}


def _adapters(flags: Flags, remarks: Remarks, name: str) -> list[Json]:
    before, items = list(flags.left), [it for it in flags.take_list(name) if it]
    try:
        return [_adapter(name, it).to_json() for it in items]
    except ValidationError:
        remarks.note(name, "kept in runtime.args and not sealed: one has a name or key of its own")
        flags.left = before
        return []


def _adapter(flag: str, item: str) -> Adapter:
    if not item.lstrip().startswith("{"):
        name, _, path = item.partition("=")
        return Adapter(name=name, model=path or name)
    ours = {"path": "model", "base_model_name": "parent", "lora_name": "name", "lora_path": "model"}
    return Adapter.model_validate({ours.get(k, k): it for k, it in _object(flag, item).items()})


def _same(flags: Flags, remarks: Remarks, implied: dict[str, str | None]) -> None:
    for name, value in implied.items():
        if flags.take(name) not in (None, value):
            remarks.lose(name, "a seal takes the tokenizer from the target: put it in its folder")


def _dtype(flags: Flags) -> str | None:
    given = flags.take("--dtype") or "auto"
    return _DTYPES.get(given, given)


def _our_name(engine: str, method: str) -> str:
    ours = {theirs.lower(): str(name) for name, theirs in DRIVERS[engine].methods.items()}
    return ours.get(method.lower(), method.lower())


def _object(flag: str, text: str) -> Json:
    if not isinstance(document := _parsed(text), dict):
        raise CliError(f"{flag} is not a JSON object: check its quotes")
    return document


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
