"""Text and JSON records from a file, however it was saved. No error quotes what the file holds."""

import bz2
import codecs
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//)[^\n]*)*+")


class UnreadableData(Exception):
    """Says where the fault is, and what to do about it."""


def read_text(path: Path, *, legacy_encoding: str | None = None) -> str:
    """Decompressed and decoded, with `\\n` at the end of every line."""
    raw = _read_bytes(path)
    for magic, kind in _OTHER_FORMATS.items():
        if raw.startswith(magic):
            raise UnreadableData(f"it is {kind}; save the data itself as text")
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        if not legacy_encoding:
            line = raw.count(b"\n", 0, error.start) + 1
            raise UnreadableData(f"line {line} is not UTF-8; save the file as UTF-8") from None
        text = raw.removeprefix(codecs.BOM_UTF8).decode(legacy_encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_records(text: str, wrappers: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each record and its place, from JSON Lines, an array, or an array under one of `wrappers`."""
    values = list(_json_values(text))
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict):
            whole = next((it for key in wrappers if isinstance(it := whole.get(key), list)), whole)
        if isinstance(whole, list):
            return ((f"record {number}", it) for number, it in enumerate(whole, start=1))
    return ((f"line {line}", value) for line, value in values)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_file() and path.stat().st_size > SIZE_LIMIT:
            raise UnreadableData("it is larger than 1 GiB; use a sample of it")
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next((it for magic, it in _OPENERS.items() if start.startswith(magic)), None)
            source = opener(file) if opener else file
            pieces: list[bytes] = []
            while piece := source.read(1 << 24):
                pieces.append(piece)
                if sum(map(len, pieces)) > SIZE_LIMIT:
                    raise UnreadableData("it holds more than 1 GiB; use a sample of it")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "it is compressed, and damaged or cut short"
        raise UnreadableData(cause) from error
    return b"".join(pieces)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the record from line {line}" if error.lineno != line else ""
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}{begun}"
            raise UnreadableData(f"line {error.lineno} is not JSON: {cause}") from None
        except RecursionError:
            raise UnreadableData(f"line {line} nests too deeply") from None
        except ValueError:
            raise UnreadableData(f"line {line} holds a number that is too long") from None
        yield line, value
