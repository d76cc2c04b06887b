"""From a client's options to the engine's requests, checked against this release's limits.

A lower `priority` goes first, and may preempt. A negative one counts as 0 unless
`SPECRELEASE_ALLOW_PRIORITY` is `true`, so a client can step back but not ahead.

Requests share cached prefixes, and the time to the first token shows when they do. They share only
if their `cache_salt` and `prompt_cache_key` are both the same, in the target's cache and in the
draft's, local or remote. Requests with neither share with each other, so give each tenant a salt
that others cannot guess.
"""

from collections.abc import Iterator, Mapping, Sequence

from specrelease_pod.serving.config import Config
from specrelease_pod.serving.errors import ApiError, invalid
from specrelease_pod.serving.salt import salt_of
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.grammar import LarkGrammar
from specrelease_runtime.server.options import (
    ChatOptions,
    CompletionOptions,
    Options,
)
from specrelease_runtime.server.schemas import Trials, source_of
from specrelease_runtime.server.text import Text

DEFAULT_COMPLETION_TOKENS = 16


class Admission:
    def __init__(self, config: Config, release_id: str, text: Text, limits: Limits) -> None:
        self._config = config
        self._certified = frozenset(config.bundle.verifier.sampler_features)
        self._release_id = release_id
        self._text = text
        self._limits = limits
        self._trials = Trials()

    @property
    def has_chat_template(self) -> bool:
        return self._text.template is not None

    @property
    def max_context(self) -> int:
        return self._limits.max_context

    def prompts(self, options: CompletionOptions | ChatOptions) -> list[list[int]]:
        """Nothing is tokenized after the first prompt that cannot be served."""
        if isinstance(options, ChatOptions):
            return [self._chat(options)]
        prompts = []
        for prompt in options.prompts:
            prompts.append(self._encode(prompt) if isinstance(prompt, str) else prompt)
            self._max_tokens(options, prompts[-1])
        return prompts

    def grammar(self, options: Options) -> LarkGrammar | None:
        """It may take seconds, in which this thread only waits."""
        if not (options.response_format or options.functions):
            return None
        param = "tools" if options.functions else "response_format"
        if options.ignore_eos or options.min_tokens:
            raise invalid(param, f"ignore_eos and min_tokens cannot go with {param}")
        if not self._text.stop_tokens:
            raise invalid(param, f"{param} needs a model with an end token")
        salt = salt_of(options.cache_salt, options.prompt_cache_key)
        # The trial knows no tokenizer, and what a client wrote is the same without one.
        self._trials.run(param, source_of(param, self._rules(options, {})), salt)
        source = source_of(param, self._rules(options, self._text.added_tokens))
        return LarkGrammar(self._text.for_grammars, source, salt)

    def requests(
        self,
        options: Options,
        prompts: Sequence[Sequence[int]],
        ids: Iterator[int],
        grammar: LarkGrammar | None = None,
    ) -> list[Request]:
        requests: list[Request] = []
        priority = options.priority if self._config.allow_priority else max(options.priority, 0)
        salt = salt_of(options.cache_salt, options.prompt_cache_key)
        self._check_tokens("stop_token_ids", options.stop_token_ids)
        ends = frozenset() if options.ignore_eos else self._text.stop_tokens
        stops = {"stop"} if options.stops or options.stop_token_ids else set()
        for prompt in prompts:
            sampling = options.sampling()
            self._check_tokens("logit_bias", [token for token, _ in sampling.logit_bias])
            features = sampling.features | stops
            max_tokens, tokens = self._max_tokens(options, prompt), tuple(prompt)
            self._check_tokens("messages" if isinstance(options, ChatOptions) else "prompt", prompt)
            requests.extend(
                Request(
                    id=next(ids),
                    prompt=tokens,
                    max_tokens=max_tokens,
                    sampling=sampling,
                    stop_tokens=ends.union(options.stop_token_ids),
                    choice=choice,
                    priority=priority,
                    cache_salt=salt if self._config.prefix_cache else None,
                    may_speculate=features <= self._certified,
                    release_id=self._release_id,
                    grammar=grammar,
                )
                for choice in range(options.n)
            )
        return requests

    def _rules(self, options: Options, added: Mapping[str, int]) -> str:
        content = options.response_format.rule() if options.response_format else None
        if not (isinstance(options, ChatOptions) and options.functions):
            return f"start: {content}"
        return self._text.dialect.rules(
            options.functions,
            added,
            required=options.tool_choice != "auto",
            parallel=options.parallel_tool_calls and isinstance(options.tool_choice, str),
            content=content,
        )

    def _encode(self, prompt: str) -> list[int]:
        self._check_length("prompt", prompt)
        return self._text.encode(prompt, add_special_tokens=True)

    def _chat(self, options: ChatOptions) -> list[int]:
        template, markup = self._text.template, self._text.markup
        if template is None or markup is None:
            raise invalid("messages", "this model has no chat template; use /v1/completions")
        messages, tools = self._text.dialect.adapt(
            [message.for_template() for message in options.messages],
            [tool.for_template() for tool in options.tools] if options.functions else [],
        )
        rendered = template.render(messages, options.chat_template_kwargs, tools)
        self._check_length("messages", rendered)
        return markup.encode(rendered, messages, options.chat_template_kwargs, tools)

    def _check_length(self, param: str, prompt: str) -> None:
        if self._text.surely_exceeds(prompt, self._limits.max_context):
            raise self._too_long(param, "more")

    def _too_long(self, param: str, length: str) -> ApiError:
        message = (
            f"this model's maximum context length is {self._limits.max_context} tokens, "
            f"but the prompt has {length}"
        )
        return ApiError(400, "context_length_exceeded", message, param)

    def _max_tokens(self, options: Options, prompt: Sequence[int]) -> int:
        is_chat, context = isinstance(options, ChatOptions), self._limits.max_context
        param = "messages" if is_chat else "prompt"
        if not prompt:
            raise invalid(param, "the prompt is empty")
        room = context - len(prompt)
        default = room if is_chat else min(room, max(DEFAULT_COMPLETION_TOKENS, options.min_tokens))
        max_tokens = options.output_limit or max(default, 1)
        if max_tokens > room:
            raise self._too_long(param, f"{len(prompt)} and the output may have {max_tokens}")
        if options.min_tokens > max_tokens:
            raise invalid("min_tokens", f"min_tokens is more than the {max_tokens} allowed")
        return max_tokens

    def _check_tokens(self, param: str, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._limits.vocabulary:
            raise invalid(param, f"token IDs must be from 0 to {self._limits.vocabulary - 1}")
