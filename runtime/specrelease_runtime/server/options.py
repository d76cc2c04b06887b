"""The bodies of completion requests.

A `prompt` is text, token IDs, or a list of either. A message's `content` is a string or text parts.
`max_completion_tokens` wins over `max_tokens`, and with neither a chat's output may fill the
context. `chat_template_kwargs` go to the model's template, which may not use them, as does an
assistant turn's `reasoning_content`.

Defaults are OpenAI's, not those of the checkpoint's `generation_config.json`. Biases and penalties
apply first, then temperature, `top_k`, `top_p` and `min_p`; log-probabilities are the target's
before any of them. A request that uses a feature missing from the bundle's
`verifier.samplerFeatures` runs at K=0.

A stop string sees a special token if it spells all of it, or if `skip_special_tokens` is false. In
a stream, each chunk's log-probabilities are those of its text. The last also has those of the stop.
"""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator

from specrelease_pod.serving.errors import invalid
from specrelease_runtime.engine.request import Sampling
from specrelease_runtime.server.body import Body, List, Neutral, is_tokens
from specrelease_runtime.server.messages import ChatMessage, Function, Tool
from specrelease_runtime.server.schemas import ResponseFormat

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_TOOLS = 128
# Below this a sample is the likeliest token anyway, and dividing by it could overflow.
_LEAST_TEMPERATURE = 1e-5

_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
# OpenAI's options and vLLM's that we lack.
_OFF = (
    *("continue_final_message", "early_stopping", "echo", "include_stop_str_in_output"),
    *("return_mm_kwargs", "return_prompt_text", "return_token_ids", "return_token_offsets"),
    *("return_tokens_as_token_ids", "return_weight_versions", "routed_experts_prompt_start"),
    *("store", "use_beam_search", "watermarking"),
)
_ON = ("add_generation_prompt", "include_reasoning", "spaces_between_special_tokens")
_EMPTY = (
    *("bad_words", "documents", "functions", "logprob_token_ids", "media_io_kwargs"),
    *("mm_processor_kwargs", "structured_outputs", "suffix", "vllm_xargs"),
)
_NEUTRAL: Neutral = {
    **dict.fromkeys(_OFF, (False,)),
    **dict.fromkeys(_ON, (True,)),
    **dict.fromkeys(_EMPTY, ("", [], {})),
    **dict.fromkeys(("best_of", "length_penalty", "stream_interval"), (1,)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
}


class StreamOptions(Body):
    labels = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Options(Body):
    labels = (
        *("metadata", "mm_payload", "prediction", "prompt_cache_retention", "request_id"),
        *("safety_identifier", "session_id", "truncation_side", "user"),
    )

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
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
        default_factory=dict, max_length=MAX_BIASES
    )
    stop: _Stop | Annotated[List[_Stop], Field(max_length=MAX_STOPS)] = Field(default_factory=list)
    stop_token_ids: List[int] = Field(default_factory=list, max_length=MAX_STOP_TOKENS)
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        options = super().parse(body)
        if options.choices > MAX_CHOICES:
            raise invalid("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        return options

    @property
    def choices(self) -> int:
        return self.n

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def functions(self) -> list[Function]:
        """Those that the reply may call."""
        return []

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
    neutral: ClassVar = _NEUTRAL | {
        "add_special_tokens": (True,),
        "parallel_tool_calls": (False, True),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or is_tokens(prompt)
        return [prompt] if is_one else prompt


class ChatOptions(Options):
    """A chat, and the reply that each `tool_choice` gets.

    - `auto`: Text, which calls may follow. With a `response_format`, either calls or that JSON.
    - `required`: One call or more.
    - A named function: One call of it.
    - `none`: Text. The model is not told of the tools.

    `parallel_tool_calls: false` allows one call at most. A call always names one of the tools, and
    its arguments keep to that tool's `parameters`. Keywords that cannot be enforced are passed
    over, unless the tool has `strict: true`. A reply whose calls are whole has the finish reason
    `tool_calls`.
    """

    neutral: ClassVar = _NEUTRAL | {"add_special_tokens": (False,)}

    messages: List[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, bool | int | str] = Field(default_factory=dict)
    tools: List[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @property
    def functions(self) -> list[Function]:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if len({it.name for it in functions}) < len(functions):
            raise invalid("tools", "two tools have the same name")
        if isinstance(choice, Tool):
            functions = [it for it in functions if it.name == choice.function.name]
        if not functions and choice not in ("none", "auto"):
            raise invalid("tool_choice", "tool_choice asks for a tool that is not among tools")
        return [] if choice == "none" else functions

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None
