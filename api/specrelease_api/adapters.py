"""LoRA adapters, which a stock engine serves beside the target."""

import re
from typing import Annotated

from pydantic import Field

from specrelease_api.pod import MODELS_FOLDER
from specrelease_api.wire import Digest, Input, Value
from specrelease_api.words import ModelName, Word

NO_ADAPTER, LOADED_LATER = "(none)", "(loaded)"
"""What drafts are counted under, beside the sealed adapters' names, which have no brackets."""


class Adapter(Input):
    """One LoRA adapter, in PEFT's layout."""

    name: Annotated[str, Field(pattern=r"^\w[\w.:/@+-]*$", max_length=128)]
    """What requests give as `model`."""
    model: ModelName
    """A Hugging Face repository, or the absolute path of a folder in the pod."""
    revision: Word | None = None
    """A branch, tag or commit of the repository. Sealing pins it to a commit."""
    parent: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The base model that vLLM lists for it in /v1/models."""

    @property
    def is_local(self) -> bool:
        return self.model.startswith("/")

    @property
    def can_move(self) -> bool:
        """Whether sealing has a commit to find for it."""
        return not (self.is_local or re.fullmatch("[0-9a-f]{40}", self.revision or ""))


class Adapters(Input):
    """LoRA adapters, on vLLM or SGLang. Certification and replay ask the target alone, and the gate
    judges all traffic together."""

    lora: tuple[Adapter, ...] | None = Field(None, max_length=256)
    """Those that every pod starts with, at most 256. Sealing finds the commits of up to 48
    repositories, so give any more their commit as `revision`. During a canary only some pods have a
    new adapter, so send it requests once it is promoted."""
    allow_loading: bool | None = None
    """Whether any client may load and unload others, through the engine's own routes. Those are not
    sealed, and last as long as the one pod that was asked. A client can then make a pod read any
    path or repository, so set an API key. A sealed adapter's or the target's name gets 403
    `sealed_model`."""
    digest: Digest | None = None
    """Pins the weights and configuration of all in `lora`. Each pod checks it as it starts."""

    def in_pod(self) -> list[tuple[Adapter, str]]:
        """Each with its folder. An engine would fetch a repository's `main`, so it gets a link."""
        return [
            (it, it.model if it.is_local else f"{MODELS_FOLDER}/adapters/{index}")
            for index, it in enumerate(self.lora or ())
        ]


class AdapterStatus(Value):
    """How well drafts do for one adapter's requests."""

    name: str
    """Or `(none)` for the target alone, and `(loaded)` for all that were loaded at run time."""
    acceptance_percent: int
    """Of the drafts that the revision's present pods have verified."""
