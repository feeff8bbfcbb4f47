"""Finding the final answer in a completion, in time linear in its length. docs/rewards.md states the rule."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, TypeVar

from grpo_lite.base.text import as_text
from grpo_lite.rewards.numbers import last_number, only_number

T = TypeVar("T")
Marker = Literal["any", "hash", "boxed", "tag"]

MAX_ANSWER = 1000  # characters inside a marker

_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>|(?<!#)#{3,}+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASH_LINE = re.compile(r"\s{0,20}+((?:the )?(?:final )?answer\b(?: is)?:? ?)?((?:(?!###|</answer>)[^\n])*+)", re.I)
_STARTS_WITH_NUMBER = re.compile(r"[-+−–$€£¥*\\( .]{0,8}+(?:\d|[dt]?frac)")
_NUMBERED_HEADING = re.compile(r"[ *]*+(?:\d++[.):] ++\**+[^\s\d]|(?:step|part|case|method) \d)", re.I)
_HEADING = re.compile(r"^#{2,6} (?:(?![ *]*+(?:the |final )?answer).*+(?=\n\s{0,20}+\S)|step \d.*+)", re.I | re.M)
_TEXT_BELOW = re.compile(r"\n\s{0,20}+(?!</answer>)\S")
_LATEX_WRAPPER = re.compile(r"\\(?:text|math)[a-z]{0,6}\{([^{}]*+)\}")
_PLACEHOLDER = re.compile(
    r"(?:[\s._?…{}<>\[\]]|\\(?:[,;: _]|q?quad|[lc]?dots|square|text|underline|(?:[hv]?phantom|hspace)\{[^{}]*+\})"
    r"|your|final|answer|insert|goes|numeric|(?<=[<\[])number|(?<=[rs] )here)*+(?<!^final)(?<!^\[\])",
    re.I,
)
# What makes a box a part of an expression, or one of two guesses.
_BEFORE_BOX = re.compile(r"(?<![-\w])-$|\\sqrt\{?$|\^\{?$")
_AFTER_BOX = re.compile(
    r"\}(?: ?\\(?:sqrt|pi|times|cdot)(?![a-z])|\^\{?\d|(?:\$|\\\))?,? or (?:maybe )?[$(]?(?:-?\d|[A-J]\b(?! [a-z]|')))"
)


def completion_text(completion: Any) -> str:
    """Returns a completion's text. TRL passes text, or a list of chat messages."""
    return completion if isinstance(completion, str) else (completion[-1].get("content") or "")


def after_thinking(text: str) -> str:
    """Returns what follows the last `</think>`. Nothing, if the thinking never ends."""
    rest = text.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def marked_answers(text: str, numeric: bool = False, marker: Marker = "any") -> list[str] | None:
    """Returns what each `####`, `\\boxed{}` and `<answer>` holds, if anything.

    None if one is open, too long or only a part.
    """
    found, at = [], 0
    while opening := _OPENING.search(text, at):
        start, kind = opening.end(), {"\\": "boxed", "<": "tag", "#": "hash"}[opening[0][0]]
        if kind == "hash":
            line = _HASH_LINE.match(text, start, start + MAX_ANSWER)
            assert line
            content = _OPENING.split(line[2], maxsplit=1)[0]
            wraps_another = content != line[2] and not any(map(str.isdigit, content))
            if wraps_another or not _is_answer_line(opening, line, content, numeric):
                at = start
                continue
            at = line.start(2) + len(content)
        else:
            end = closing_brace(text, start) if kind == "boxed" else text.find("</answer>", start)
            if end < 0:
                return None
            content, at = text[start:end], end
            before = text[max(0, opening.start() - 8) : opening.start()]
            if kind == "boxed" and (_BEFORE_BOX.search(before) or _AFTER_BOX.match(text, end)):
                return None
            if kind == "tag" and "<answer>" in content:
                return None
            while kind == "boxed" and (inner := _OPENING.match(content)) and content.endswith("}"):
                content = content[inner.end() : -1]
        if marker in ("any", kind):
            nested = marked_answers(content, numeric) if kind == "tag" else []
            if nested is None or (not nested and len(content) > MAX_ANSWER):
                return None
            blank = _PLACEHOLDER.fullmatch(content) or (kind == "tag" and not nested and "\\boxed" in content)
            found += nested or ([] if blank else [content.strip()])
    return found


def _is_answer_line(opening: re.Match[str], line: re.Match[str], content: str, numeric: bool) -> bool:
    """Whether a line of hashes marks an answer.

    Markdown headings use hashes too. A heading opens its line, holds words, and has text below it.
    """
    text, is_number, three_hashes = line.string, bool(_STARTS_WITH_NUMBER.match(content)), len(opening[0]) == 3
    if (numeric or three_hashes) and not is_number:
        return False
    if line[1]:  # "#### Answer: ..."
        return True
    if _NUMBERED_HEADING.match(content):
        return False
    opens_line = (
        not text[max(0, opening.start() - 4) : opening.start()].rpartition("\n")[2].strip() or opening.start() == 0
    )
    word = re.search(r"(?<![\\{])\b[^\W\d_]{2}", content)
    if not (opens_line and word and _TEXT_BELOW.match(text, line.end())):
        return True
    return is_number and word[0].islower() and not three_hashes  # a number with its unit


def closing_brace(text: str, start: int) -> int:
    depth = 1
    for token in _BRACE.finditer(text, start, start + MAX_ANSWER + 1):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return -1


def without_headings(text: str) -> str:
    return _HEADING.sub("", text) if "# " in text else text


def final_answer(
    text: str, read: Callable[[str], T | None], unmarked: Callable[[str], T | None] | None, numeric: bool = False
) -> T | None:
    """Returns the one value that all markers agree on; with no marker, whatever `unmarked` finds."""
    text = after_thinking(text)
    marked = marked_answers(text, numeric)
    if marked is None:
        return None
    if not marked:
        return unmarked(without_headings(text)) if unmarked else None
    values = set(map(read, marked))
    return values.pop() if len(values) == 1 else None


def final_number(text: str, strict: bool = False) -> Fraction | None:
    return final_answer(text, only_number, None if strict else last_number, numeric=True)


def gold_number(answer: Any) -> Fraction | None:
    """Returns a marked number, or the only one in the cell: the last of several would be a guess."""
    text = as_text(answer)
    return only_number(text) if text.isdecimal() else final_answer(text, only_number, only_number, numeric=True)


def final_text(text: str, strict: bool = False) -> str | None:
    return final_answer(text, _tidy, None if strict else _tidy)


def alternatives(answer: Any) -> list[Any]:
    """Returns the gold answers that count. A list means any of them."""
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _tidy(text: str) -> str | None:
    if not text.isascii():  # not NFKC as a whole, which would make x² and x2 the same
        text = re.sub("[！-～ﬀ-ﬆ]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
        text = unicodedata.normalize("NFC", text).translate(str.maketrans("‘’“”−", "''\"\"-"))
    text = " ".join(text.split())
    if wrapped := _LATEX_WRAPPER.fullmatch(text):
        text = wrapped[1]
    bare = text.removesuffix(".")
    for mark in ("**", "*", "`"):
        if len(bare) > 2 * len(mark) and bare.startswith(mark) and bare.endswith(mark):
            bare = bare[len(mark) : -len(mark)].strip()
    return bare.removesuffix(".") or text or None
