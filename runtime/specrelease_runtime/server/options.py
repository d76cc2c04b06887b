"""The bodies of completion requests. What is not implemented is refused, never ignored."""

import re
import secrets
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specrelease_pod.serving.errors import ApiError, invalid, unsupported
from specrelease_runtime.engine.request import Sampling

_MAX_CHOICES = 128
MAX_LOGPROBS = 20
_MAX_STOPS = 16
_MAX_BIASES = 1024
# Checking a body stops every stream meanwhile, for a time that grows with its values.
_MAX_VALUES = 16_384
# Below this a sample is the likeliest token anyway, and dividing by it could overflow.
_LEAST_TEMPERATURE = 1e-5

# Options that we lack, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    # What a client leaves in a reply of ours when it sends that back as history.
    "annotations": ([],),
    "tool_calls": ([],),
}

_UNION_MEMBER = re.compile(r"(constrained-)?str|bool|int|.*\[.*\]")

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_T = TypeVar("_T")
# Complaining of each of a million items would stall every stream.
_List = Annotated[list[_T], Field(fail_fast=True)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class _Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None and v not in _NEUTRAL.get(k, ())}


class StreamOptions(_Body):
    include_usage: bool = False


class Options(_Body):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=_MAX_BIASES
    )
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=_MAX_STOPS)] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    # Labels, which change no output.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            document = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not JSON: {error}") from None
        if not isinstance(document, dict):
            raise ApiError(400, "invalid_json", "the body must be a JSON object")
        _check_size(document)
        try:
            options = cls.model_validate(document)
        except ValidationError as error:
            raise _explain(error) from None
        if options.choices > _MAX_CHOICES:
            raise invalid("prompt", f"prompts times n must be at most {_MAX_CHOICES}")
        return options

    @property
    def choices(self) -> int:
        return self.n

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def output_limit(self) -> int | None:
        """None asks for as much as the context has room for."""
        return self.max_tokens

    @property
    def likeliest(self) -> int | None:
        """How many alternatives go with each log-probability; None for no log-probabilities."""
        raise NotImplementedError

    def sampling(self) -> Sampling:
        return Sampling(
            seed=secrets.randbits(64) if self.seed is None else self.seed,
            temperature=self.temperature if self.temperature >= _LEAST_TEMPERATURE else 0.0,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=tuple({int(key): bias for key, bias in self.logit_bias.items()}.items()),
            min_tokens=self.min_tokens,
            logprobs=self.likeliest,
        )


class CompletionOptions(Options):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or _is_tokens(prompt)
        return [prompt] if is_one else prompt


class TextPart(_Body):
    type: Literal["text"]
    text: str


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _List[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class ChatOptions(Options):
    messages: _List[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, bool | int | str] = Field(default_factory=dict)

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None


def _check_size(document: dict[str, Any]) -> None:
    """A list of token IDs counts as one value: it is quick to check, or fails at once."""
    values: list[Any] = [document]
    for value in values:
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict) or (isinstance(value, list) and not _is_tokens(value)):
            if len(values) + len(members) > _MAX_VALUES:
                raise invalid(None, f"the body has more than {_MAX_VALUES} values")
            values.extend(members)


def _is_tokens(values: list[Any]) -> bool:
    return not values or isinstance(values[0], int)


def _explain(error: ValidationError) -> ApiError:
    """Of a union's complaints, the one that got furthest says the most."""
    faults = error.errors(include_url=False)
    first = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(
        first,
        key=lambda it: (
            len(it["loc"]),
            it["type"] == "extra_forbidden",
            not it["type"].endswith("_type"),
        ),
    )
    # The other parts of a location name the members of unions.
    parts = [str(part) for part in fault["loc"] if not _UNION_MEMBER.fullmatch(str(part))]
    param = ".".join(parts)[:128]
    if fault["type"] == "extra_forbidden":
        return unsupported(param or "an option")
    if fault["type"] == "too_long":
        return invalid(param, f"{param} may have at most {fault['ctx']['max_length']} items")
    return invalid(param, f"{param}: {fault['msg']}")
