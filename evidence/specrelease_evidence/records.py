"""Text and JSON records from a file, however it was saved. No error quotes what the file holds."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import webencodings

SIZE_LIMIT = 1 << 30
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer",
}
# Joined files bring a byte order mark each, and DOS tools end a file with Ctrl-Z.
BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//|```)[^\n]*)*+")

Note = Callable[[str], None]
"""Is told of whatever a file holds that was not used."""


class UnreadableData(Exception):
    """Says where the fault is, and what to do about it."""


def decoded(raw: bytes, errors: str = "strict") -> str:
    """As its byte order mark says, or else as UTF-8."""
    try:
        return webencodings.decode(raw, "utf-8", errors)[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableData(f"line {line} is not UTF-8; save the file as UTF-8") from None


def read_text(path: Path, errors: str = "strict") -> str:
    """Decompressed and decoded, with `\\n` at the end of every line."""
    return decoded(_read_bytes(path), errors).replace("\r\n", "\n").replace("\r", "\n")


def json_records(
    text: str, wrappers: tuple[str, ...], note: Note, keep: Callable[[dict[str, Any]], Any] = dict
) -> Iterator[tuple[str, Any]]:
    """Each record and its place, from JSON Lines, an array, or an array under one of `wrappers`.

    Each object is replaced by what `keep` makes of it as soon as it is parsed.
    """
    values = _json_values(text, keep)
    first = list(islice(values, 2))
    if len(first) == 1:
        whole = first[0][1]
        if isinstance(whole, dict) and (key := wrapper_in(whole, wrappers)):
            if beside := whole.keys() - {key}:
                note(f"ignored beside {key}: {', '.join(sorted(map(field_name, beside))[:20])}")
            whole = whole[key]
        if isinstance(whole, list):
            return ((f"record {number}", it) for number, it in enumerate(whole, start=1))
    return ((f"line {line}", value) for line, value in chain(first, values))


def wrapper_in(record: dict[str, Any], wrappers: tuple[str, ...]) -> str | None:
    return next((key for key in wrappers if isinstance(record.get(key), list)), None)


def field_name(key: str) -> str:
    """Some files use a prompt as a key, so only what looks like a name is shown."""
    return key if re.fullmatch(r"[\w.-]{1,48}", key, re.ASCII) else "(another field)"


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_file() and path.stat().st_size > SIZE_LIMIT:
            raise UnreadableData("it is larger than 1 GiB; use a sample of it")
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((it for magic, it in _OPENERS.items() if start.startswith(magic)), None)
            source = opener(file) if opener else file
            whole = io.BytesIO()
            while piece := source.read(1 << 16):
                whole.write(piece)
                if whole.tell() > SIZE_LIMIT:
                    raise UnreadableData("it holds more than 1 GiB; use a sample of it")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "it is compressed, and damaged or cut short"
        raise UnreadableData(cause) from error
    raw = whole.getvalue()
    for magic, kind in _OTHER_FORMATS.items():
        if raw.startswith(magic):
            raise UnreadableData(f"it is {kind}; save the data itself as text")
    return raw


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise UnreadableData(f"{field_name(key)} is given twice; remove one")
    return record


def _json_values(text: str, keep: Callable[[dict[str, Any]], Any]) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(
        strict=False, object_pairs_hook=lambda it: keep(_without_repeats(it))
    )
    line, start, end = 1, 0, 0
    while (gap := BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the record from line {line}" if error.lineno != line else ""
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}{begun}"
            raise UnreadableData(f"line {error.lineno} is not JSON: {cause}") from None
        except UnreadableData as error:
            raise UnreadableData(f"in the JSON from line {line}, {error}") from None
        except RecursionError:
            raise UnreadableData(f"line {line} nests too deeply") from None
        except ValueError:
            raise UnreadableData(f"line {line} holds a number that is too long") from None
        yield line, value
