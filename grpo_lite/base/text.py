"""Text from files, and from cells of any type."""

import codecs
import json
import math
from decimal import Decimal
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def as_text(value: Any) -> str:
    """Returns a cell as text, however it was stored: 18, 18.0 and "18" are all "18". Empty for null and NaN."""
    if type(value) is str:
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(float(value))).normalize(), "f")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip()


def read_text(path: Path, max_bytes: int) -> str:
    """Returns the text of a recipe or a template, with `\\n` line ends and no byte-order mark."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes / 2**20:g} MB for this kind of file.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return decode(raw, path, marked_encoding(raw) or "utf-8", "Save it as UTF-8.")


def decode_data(raw: bytes, path: Path, encoding: str | None) -> str:
    """Decodes a data file: by its byte-order mark, else as UTF-8, else by `data.encoding`. Nothing is guessed."""
    fix = "Save it as UTF-8, or set data.encoding to what it is in, such as cp1252, cp1251, gbk or utf-16-le."
    try:
        return decode(raw, path, marked_encoding(raw) or "utf-8", fix)
    except InputError:
        if not encoding:
            raise
    return decode(raw, path, encoding, fix)


def marked_encoding(raw: bytes) -> str | None:
    return next((name for mark, name in _MARKS if raw.startswith(mark)), None)


def decode(raw: bytes, path: Path, encoding: str, fix: str) -> str:
    try:
        text = raw.decode(encoding)
    except LookupError as error:
        raise InputError(f"data.encoding: '{encoding}' is not an encoding. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {encoding} text. {fix}") from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file in {encoding}. {fix}")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
