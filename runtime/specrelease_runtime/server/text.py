"""A checkpoint's tokenizer, stop tokens and chat template."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from specrelease_pod.serving.chat import (
    TextError,
    named_tokens,
    read_object,
    read_settings,
    read_template,
)
from specrelease_runtime.grammar import Vocabulary
from specrelease_runtime.server.dialects import dialect_of
from specrelease_runtime.server.markup import Markup

_PIECE_CHARACTERS = 8192
# More than the tokens that are gained by cutting a word, or a special token, in two.
_TOKENS_PER_CUT = 32
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level tokenizers spell the printable bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Text:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            raise TextError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        ids: dict[str, int] = self.tokenizer.get_vocab()
        self.vocabulary = max(ids.values()) + 1
        self._longest_token = max(map(len, ids))
        self._added = self.tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self.tokenizer.decoder)
        settings = read_settings(folder)
        self.template = read_template(folder, settings)
        self.markup = Markup(self.tokenizer, self.template) if self.template else None
        self.stop_tokens = self._stop_tokens(folder, named_tokens(settings).get("eos_token"))
        self.for_grammars = Vocabulary(folder, self.vocabulary, self.stop_tokens)
        self.dialect = dialect_of(self.template.source if self.template else "")
        self.added_tokens = {
            token.content: id_ for id_, token in self._added.items() if id_ not in self.stop_tokens
        }
        """Those that a reply may hold before its end."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch form lets other threads run meanwhile.
        encodings = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encodings[0].ids
        return ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Reads a long text piece by piece, and no further than it takes to tell."""
        if len(text) > tokens * self._longest_token:
            return True
        if len(text) <= max(tokens, _PIECE_CHARACTERS):
            return False
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = self.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False)
            least += len(piece) - _TOKENS_PER_CUT
            if least > tokens:
                return True
        return False

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        spelling: str = self.tokenizer.id_to_token(token) or ""
        if token in self._added:
            return spelling.encode()
        if self._byte_level and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def _stop_tokens(self, folder: Path, eos_token: str | None) -> frozenset[int]:
        tokens = [self.tokenizer.token_to_id(eos_token) if eos_token else None]
        for file in ("config.json", "generation_config.json"):
            named = read_object(folder / file).get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        return frozenset(it for it in tokens if isinstance(it, int) and 0 <= it < self.vocabulary)
