"""A chat's control tokens are those that its template wrote. What a client wrote is plain text.

The template is rendered again with the characters that could begin such a token masked in all that
the client sent. Masks keep every position, so the tokens that remain show which are the template's,
even where it builds one from parts, or joins a client's fragments into one.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from specrelease_api.wire import Json
from specrelease_pod.serving.chat import ChatTemplate, any_of
from specrelease_pod.serving.errors import ApiError, invalid

Messages = Sequence[Mapping[str, Any]]
_TAG = re.compile(r"</?\w+>")
_MASK = "~"


class Markup:
    """Tokenizes a rendered chat.

    In a chat, only the template writes special tokens and the tokens that mark turns. A spelling
    such as `<|im_end|>` in any role's `content`, in `name`, in a tool or a call, or in
    `chat_template_kwargs` is plain text; where a model cannot take it as text, the request gets
    400. Other chats get the tokens that `transformers` gives. A `prompt` of `/v1/completions` has
    no template, so there a spelling is the token.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        added = tokenizer.get_added_tokens_decoder()
        control = {
            id_: token.content
            for id_, token in added.items()
            if token.special or template.marks_turns(token.content)
        }
        self._control = control.keys() - {_unknown_id(tokenizer)}
        self._spelling = re.compile(any_of(control.values()))
        # Templates look for tags such as </think> in content, so those must stay legible.
        tags = [it for it in _TAG.findall(template.source) if not self._spelling.search(it)]
        self._opener = re.compile(f"(?!{any_of(tags)}){any_of(it[0] for it in control.values())}")

        # The same model, to which control tokens are known only by names that no client knows.
        self._secret = secrets.token_hex(16)
        self._strict = strict = Tokenizer(tokenizer.model)
        strict.normalizer, strict.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        renamed = {
            id_: _renamed(token, self._secret) if id_ in control else token
            for id_, token in added.items()
        }
        strict.add_tokens(list(renamed.values()))
        self._true_id = {strict.token_to_id(token.content): id_ for id_, token in renamed.items()}

    def encode(
        self,
        rendered: str,
        messages: Messages,
        variables: Mapping[str, Any],
        tools: list[Json] | None = None,
    ) -> list[int]:
        """`rendered` is what the template makes of the others."""
        masked = self._template.render(
            [self._masked(it) | {"role": it["role"]} for it in messages],
            self._masked(variables),
            self._masked(tools),
        )
        own = list(self._spelling.finditer(masked))
        if self._spelling.findall(rendered) == [it[0] for it in own]:
            ids = _encode(self._tokenizer, rendered)
            # A normalizer can make a token of text that does not spell it.
            if sum(it in self._control for it in ids) <= len(own):
                return ids
        parts, start = [], 0
        for token in own:
            if rendered[token.start() : token.end()] != token[0]:
                raise _inseparable()
            parts.append(rendered[start : token.start()] + self._secret)
            start = token.start()
        ids = _encode(self._strict, "".join([*parts, rendered[start:]]))
        # Some vocabularies can reach a control token from plain text too.
        if any(it in self._control and it not in self._true_id for it in ids):
            raise _inseparable()
        return [self._true_id.get(it, it) for it in ids]

    def _masked(self, value: Any, *, is_nested: bool = False) -> Any:
        """Within a message's fields, the keys are the client's too."""
        if isinstance(value, list):
            return [self._masked(it, is_nested=True) for it in value]
        if isinstance(value, Mapping):
            return {
                self._masked(name) if is_nested else name: self._masked(it, is_nested=True)
                for name, it in value.items()
            }
        return self._opener.sub(_MASK, value) if isinstance(value, str) else value


def _inseparable() -> ApiError:
    return invalid("messages", "they spell a special token that this model cannot take as text")


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _renamed(token: AddedToken, prefix: str) -> AddedToken:
    return AddedToken(
        prefix + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
    )


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """Plain text comes to it where the vocabulary lacks a character."""
    name = getattr(tokenizer.model, "unk_token", None)
    return tokenizer.token_to_id(name) if name else None
