"""Text as people store it: files in the encodings that editors and spreadsheets write, and cells of any type."""

import codecs
import json
import logging
import math
from decimal import Decimal
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError

log = logging.getLogger(__name__)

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


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    """Returns the file's text with `\\n` line ends and no byte-order mark."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes / 2**20:g} MB for this kind of file.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return decode(raw, path, encoding)


def decode(raw: bytes, path: Path, encoding: str | None) -> str:
    encoding = encoding or _detect(raw, path)
    try:
        text = raw.decode(encoding)
    except LookupError as error:
        raise InputError(f"data.encoding: '{encoding}' is not an encoding. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {encoding} text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _detect(raw: bytes, path: Path) -> str:
    for mark, name in _MARKS:
        if raw.startswith(mark):
            return name
    head = raw[:2000]
    if head.count(0) > len(head) / 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        # Windows-1252 text is almost never valid UTF-8 by chance. If much of it is, this is damaged UTF-8.
        lenient = raw.decode("utf-8", errors="replace")
        broken = lenient.count("\ufffd")
        if len(lenient) - len(lenient.encode("ascii", errors="ignore")) - broken < broken:
            log.warning("%s is not UTF-8; reading it as Windows-1252. If letters look wrong, save it as UTF-8.", path)
            return "cp1252"
    return "utf-8"
