"""The flags that make a bundle, for the verbs that run the runtime with no cluster."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specrelease_cli.errors import fail

if TYPE_CHECKING:
    from specrelease_api.bundle import Bundle


class VerifierChoice(StrEnum):
    COUPLED = "coupled"
    REJECTION = "rejection"


TargetOption = Annotated[str, Option(help="A Hugging Face repository, or a folder.")]
RevisionOption = Annotated[str | None, Option(help="The target's branch, tag or commit.")]
VerifierOption = Annotated[VerifierChoice, Option(help="How drafts are accepted.")]
MaxDepthOption = Annotated[int | None, Option(help="The most draft tokens in a round. Unset, 5.")]
MinConfidenceOption = Annotated[
    float | None, Option(help="End a proposal once it is less likely than this to be right.")
]
QuantizeDraftOption = Annotated[
    bool, Option("--quantize-draft", help="Hold the draft model's weights as int8.")
]
MaxBatchOption = Annotated[
    int | None,
    Option(help="The most choices decoded together. Unset, 16 on a CPU and 128 on a GPU."),
]
MaxContextOption = Annotated[
    int | None,
    Option(help="The most tokens in a request. Unset, what the model and KV cache allow."),
]
KvCacheTokensOption = Annotated[
    int | None, Option(help="The size of the KV cache. Unset, it is sized for the device.")
]


def target_of(model: str, revision: str | None) -> dict[str, Any]:
    return {"model": _locate(model), "revision": revision}


def proposer_of(
    name: str, max_depth: int | None, min_confidence: float | None, quantize: bool
) -> dict[str, Any]:
    model = {} if name in ("none", "ngram") else _drafter(_locate(name))
    depth = {} if max_depth is None else {"maxDepth": max_depth}
    rest = {"minConfidence": min_confidence, "quantization": "int8" if quantize else None}
    return {"method": name} | model | depth | rest


def verifier_of(verifier: VerifierChoice) -> dict[str, Any]:
    promise = {"promise": "Distribution"} if verifier is VerifierChoice.REJECTION else {}
    return {"algorithm": verifier.value} | promise


def runtime_of(batch: int | None, context: int | None, kv_tokens: int | None) -> dict[str, Any]:
    return {"maxBatch": batch, "maxContext": context, "kvCacheTokens": kv_tokens}


def schedule_of(text: str) -> list[dict[str, int]]:
    steps = [re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", step) for step in text.split(",")]
    if not all(steps):
        fail("--schedule takes BATCH:DEPTH steps, such as 2:5,8:2")
    return [{"upToBatch": int(step[1]), "depth": int(step[2])} for step in steps if step]


def sealed(document: dict[str, Any]) -> "Bundle":
    from pydantic import ValidationError

    from specrelease_api.bundle import Bundle
    from specrelease_pod.sealing.seal import seal
    from specrelease_pod.sealing.sources import SourceError
    from specrelease_runtime.kernels.build import kernel_build

    try:
        result = seal(Bundle.model_validate(document), kernel_build())
    except ValidationError as error:
        fail(*(f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()))
    except SourceError as error:
        fail(str(error))
    return result.bundle or fail(*(f"{it.reason}: {it.message}" for it in result.faults))


def _drafter(model: str) -> dict[str, str]:
    from specrelease_pod.head_config import is_head
    from specrelease_pod.sealing.sources import SourceError, locate

    try:
        config = locate(model, None).read_json("config.json")
    except SourceError:  # Sealing says why.
        config = {}
    return {"method": "eagle3" if is_head(config) else "draft", "model": model}


def _locate(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() or model.startswith((".", "~")) else model
