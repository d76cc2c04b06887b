"""`specrelease init`: write a release for a model."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from specrelease_cli.errors import CliError
from specrelease_cli.options import Format, NamespaceOption
from specrelease_cli.text import printable

_STOCK_BATCH = 32


def init(
    model: Annotated[str, Argument(help="A Hugging Face repository, or a path in the pod.")],
    name: Annotated[str | None, Option(help="The release's name. Unset, the model's.")] = None,
    proposer: Annotated[str, Option(help="ngram, none, mtp, a draft model or a head.")] = "ngram",
    method: Annotated[
        str | None, Option(help="draft, eagle, eagle3 or mtp. Unset, the proposer's config tells.")
    ] = None,
    replicas: Annotated[int, Option(help="The pods that serve.")] = 1,
    gpus: Annotated[int, Option(min=0, help="NVIDIA GPUs for each pod.")] = 0,
    engine: Annotated[
        str, Option(help="specrelease (built in), vllm, sglang, llama.cpp or tensorrt-llm.")
    ] = "specrelease",
    token_secret: Annotated[
        str | None, Option(help="A Secret whose key `token` opens a gated model.")
    ] = None,
    namespace: NamespaceOption = None,
    output: Annotated[Format, Option("--output", "-o", help="How to print it.")] = Format.YAML,
) -> None:
    """Print a release for a model, to edit or to apply. It needs no cluster.

    The `config.json` of a model in `--proposer` tells whether it is a draft model or a head. Give
    `--method` where that file is unclear or cannot be read. On a stock engine, `--gpus` above 1 is
    tensor parallelism.
    """
    from specrelease_api.names import API_VERSION
    from specrelease_api.validation import validate
    from specrelease_api.wire import without_nulls
    from specrelease_cli.output import print_documents

    if (word := proposer.lower().replace("-", "")) in ("draft", "eagle", "eagle3"):
        raise CliError(f"{word} needs a model: give --proposer MODEL --method {word}")
    if word not in ("none", "ngram", "mtp"):
        drafts = {"method": method or _method_of(proposer), "model": proposer}
    elif method in (None, word):
        drafts = {"method": word}
    else:
        raise CliError(f"--method {method} needs a model in --proposer")
    bundle = {"target": {"model": model}, "proposer": drafts, "runtime": _runtime(engine, gpus)}
    release = without_nulls(
        {
            "apiVersion": API_VERSION,
            "kind": "SpeculativeRelease",
            "metadata": {"name": name or _name_for(model), "namespace": namespace},
            "spec": {
                "replicas": replicas,
                "bundle": bundle,
                "template": _template(gpus, token_secret),
            },
        }
    )
    if problems := validate(release):
        raise CliError(*map(str, problems))
    print_documents(output, release)


def _method_of(model: str) -> str:
    config = _config_of(model)
    kind = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "eagle3" in kind or "draft_vocab_size" in config:
        return "eagle3"
    if found := re.search("eagle|mtp|nextn", kind):
        return "eagle" if found[0] == "eagle" else "mtp"
    # The first EAGLE heads call themselves Llama models of one layer.
    if config.get("num_hidden_layers") == 1 or (not config and re.search("(?i)eagle|mtp", model)):
        raise CliError(f"{model} may be a head: give --method draft, eagle, eagle3 or mtp")
    if not config:
        note = f"warning: cannot read the config of {model}; if it is a head, give --method"
        echo(printable(note), err=True)
    return "draft"


def _config_of(model: str) -> dict[str, Any]:
    """Empty if it cannot be had, as for a gated model or a path in the pod."""
    from huggingface_hub import hf_hub_download

    try:
        is_path = model.startswith("/")
        file = Path(model, "config.json") if is_path else hf_hub_download(model, "config.json")
        return dict(json.loads(Path(file).read_bytes()))
    except Exception:  # The hub client passes on its HTTP library's errors too.
        return {}


def _name_for(model: str) -> str:
    from specrelease_api.names import MAX_RELEASE_NAME

    words = re.findall(r"[a-z0-9]+", model.rstrip("/").rpartition("/")[2].lower())
    name = "-".join(words if words and words[0][0].isalpha() else ["model", *words])
    return name[:MAX_RELEASE_NAME].rstrip("-")


def _runtime(engine: str, gpus: int) -> dict[str, Any] | None:
    """On a stock engine, promotion needs a batch cap to know the peak by."""
    runtime: dict[str, Any] = (
        {} if engine == "specrelease" else {"engine": engine, "maxBatch": _STOCK_BATCH}
    )
    return runtime | ({"topology": {"tp": gpus}} if gpus > 1 else {}) or None


def _template(gpus: int, secret: str | None) -> dict[str, Any] | None:
    if not (gpus or secret):
        return None
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": secret, "key": "token"}}}
    container = {
        "name": "runtime",
        "resources": {"limits": {"nvidia.com/gpu": gpus}} if gpus else None,
        "env": [token] if secret else None,
    }
    toleration = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    return {"spec": {"containers": [container], "tolerations": [toleration] if gpus else None}}
