"""Finding the final answer in a completion, in time linear in its length. docs/rewards.md states the rule."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Literal, TypeVar

from grpo_lite.base.text import as_text
from grpo_lite.replies.reply import Reply, as_reply
from grpo_lite.rewards.fences import unfenced
from grpo_lite.rewards.numbers import only_number, stated_number
from grpo_lite.rewards.prose import number_in_prose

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
    r"|your|final|answer|insert|goes|numeric|(?<=[<\[])number|(?<=[rs] )here)*+(?<!^final)",
    re.I,
)
_BRACKETS = re.compile(r"\s*+[{}<>\[\]][\s{}<>\[\]]*+")  # which can be an answer
# What makes a box a part of an expression, or one of two guesses.
_BEFORE_BOX = re.compile(r"(?<![-\w])-$|\\sqrt\{?$|\^\{?$")
_AFTER_BOX = re.compile(
    r"\}(?: ?\\(?:sqrt|pi|times|cdot)(?![a-z])|\^\{?\d|(?:\$|\\\))?,? or (?:maybe )?[$(]?(?:-?\d|[A-J]\b(?! [a-z]|')))"
)


def marked_answers(text: str, numeric: bool = False, marker: Marker = "any", blanks: bool = False) -> list[str] | None:
    """Returns what each `####`, `\\boxed{}` and `<answer>` holds, if anything.

    None if one is open, too long or only a part. Placeholders such as `...` count only with `blanks`.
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
            counts = not blank or _BRACKETS.fullmatch(content) or (blanks and content.strip())
            found += nested or ([content.strip()] if counts else [])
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


def answer_spans(reply: Reply, unmarked: Callable[[str], str | None] | None, numeric: bool = False) -> list[str]:
    """Returns what the markers hold; with no marker, whatever `unmarked` finds."""
    text = reply.content
    if reply.cut_off and not text.endswith(". "):  # a number at the cut might have gone on
        text = text.rstrip("0123456789.,/ ")
    if (marked := marked_answers(text, numeric)) != []:
        return marked or []
    return [found] if unmarked and (found := unmarked(without_headings(text))) else []


def agreed(spans: list[str], read: Callable[[str], T | None]) -> T | None:
    """Returns the one value that all spans have."""
    values = set(map(read, spans))
    return values.pop() if len(values) == 1 else None


def number_spans(reply: Reply, strict: bool = False, question: str = "") -> list[str]:
    in_prose = functools.partial(number_in_prose, cut_off=reply.cut_off, question=question)
    return answer_spans(reply, None if strict else in_prose, numeric=True)


def questions_in(prompts: Sequence[Any] | None, count: int) -> list[str]:
    """Returns each prompt as text, with all its messages. With no prompts, there are `count` empty ones."""
    return [""] * count if prompts is None else list(map(as_text, prompts))


def final_number(reply: Reply) -> Fraction | None:
    return agreed(number_spans(reply), stated_number)


def gold_spans(answer: Any) -> list[str]:
    text = as_text(answer)
    return [text] if text.isdecimal() else answer_spans(as_reply(text), str, numeric=True)


def gold_number(answer: Any) -> Fraction | None:
    """Returns a marked number, or the only one in the cell: the last of several would be a guess."""
    return agreed(gold_spans(answer), only_number)


def final_text(reply: Reply, strict: bool = False) -> str | None:
    """Returns the marked text, or else the whole reply. Where that is only calls, they are the answer."""
    text = reply.visible if reply.calls and not reply.content else reply.content
    if (marked := marked_answers(text)) == []:
        marked = marked_answers(text, blanks=True) or ([] if strict else [without_headings(text)])
    return agreed(marked or [], _tidy)


def alternatives(answer: Any) -> list[Any]:
    """Returns the gold answers that count. A list means any of them."""
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _tidy(text: str) -> str | None:
    if not text.isascii():  # not NFKC as a whole, which would make x² and x2 the same
        text = re.sub("[！-～ﬀ-ﬆ]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
        text = unicodedata.normalize("NFC", text).translate(str.maketrans("‘’“”−", "''\"\"-"))
    text = " ".join(unfenced(text).split())
    if wrapped := _LATEX_WRAPPER.fullmatch(text):
        text = wrapped[1]
    bare = text.removesuffix(".")
    for mark in ("**", "*", "`"):
        if len(bare) > 2 * len(mark) and bare.startswith(mark) and bare.endswith(mark):
            bare = bare[len(mark) : -len(mark)].strip()
    return bare.removesuffix(".") or text or None
