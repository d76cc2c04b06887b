"""A target's special tokens. The init container reads them, so that the agent need not."""

import contextlib
import re

import gguf
from jinja2 import TemplateError

from specrelease_api.bundle import Bundle
from specrelease_pod.sealing.sources import Source
from specrelease_pod.sealing.stock import gguf_fields, is_gguf, locate_target
from specrelease_pod.serving import chat

# Some models have no template to tell by, and mark turns with these without calling them special.
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# llama.cpp promotes some ordinary tokens of this shape, such as <end_of_turn>.
_TAG = re.compile(r"<\w{3,}>|<\|.+>")
_TURN_MARKS = {
    "ChatML": "<|im_start|> <|im_end|> <|im_sep|> <|im_middle|> <|endoftext|>",
    "Llama": "<|start_header_id|> <|end_header_id|> <|eot_id|> <|header_start|> <|eot|> <<SYS>>",
    "Mistral": "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_RESULTS] [TOOL_CALLS]",
    "Gemma": "<start_of_turn> <end_of_turn>",
    "Phi and GLM": "<|system|> <|user|> <|assistant|> <|end|> <|observation|>",
    "gpt-oss": "<|start|> <|message|> <|channel|>",
    "Granite": "<|start_of_role|> <|end_of_role|>",
    "DeepSeek": "<\uff5cUser\uff5c> <\uff5cAssistant\uff5c>",
}


def special_tokens(sealed: Bundle) -> list[str]:
    """Raises SourceError and TextError. Those of a target in a bucket cannot be read."""
    if sealed.target.unchecked:
        return sorted(token for family in _TURN_MARKS.values() for token in family.split())
    source = locate_target(sealed)
    added, template = _of_gguf(source) if is_gguf(source) else _of_checkpoint(source)
    return sorted(
        token
        for token, is_special in added.items()
        if token.strip()
        and (is_special or _BARRED.fullmatch(token) or (template and template.marks_turns(token)))
    )


def _of_checkpoint(source: Source) -> tuple[dict[str, bool], chat.ChatTemplate | None]:
    settings, template = chat.read_settings(source.folder), None
    with contextlib.suppress(chat.TextError):  # The engine may have been given another.
        template = chat.read_template(source.folder, settings)
    listed = chat.read_object(source.folder / "tokenizer.json").get("added_tokens", [])
    listed += settings.get("added_tokens_decoder", {}).values()
    special = [it["content"] for it in listed if it.get("special")]
    special += (
        *chat.named_tokens(settings).values(),
        *settings.get("additional_special_tokens", ()),
    )
    added = {it["content"]: False for it in listed}
    return added | {it: True for it in special if isinstance(it, str)}, template


def _of_gguf(source: Source) -> tuple[dict[str, bool], chat.ChatTemplate | None]:
    fields, template = gguf_fields(source, "chat_template"), None
    added = {
        token: kind == gguf.TokenType.CONTROL
        for token, kind in zip(fields["tokens"], fields["token_type"], strict=False)
        if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED) or _TAG.fullmatch(token)
    }
    with contextlib.suppress(KeyError, TemplateError):
        template = chat.ChatTemplate(fields["chat_template"], {"bos_token": "", "eos_token": ""})
    return added, template
