"""Symbolic maths through math-verify.

It runs in a worker that can be killed: simplification may never return, and math-verify's own
timeouts work neither off the main thread nor on Windows.
"""

import atexit
import dataclasses
import functools
import logging
import re
import threading
from collections.abc import Sequence
from typing import Any

from grpo_lite.base.process import Worker
from grpo_lite.base.text import as_text
from grpo_lite.rewards.answers import (
    MAX_ANSWER,
    after_thinking,
    alternatives,
    completion_text,
    gold_number,
    marked_answers,
    without_headings,
)
from grpo_lite.rewards.numbers import last_number, number_in_words

_LOCK = threading.Lock()
_E_NOTATION = re.compile(r"(?<![\w.])(\d++(?:\.\d++)?)[eE]\+?(-?\d{1,4}+)(?![\w^])")
_BASE, _SCALE = r"\d_\{?(\d++)", r"thousand|[mb]illion|trillion"
_CLAIM = re.compile(r"answer(?: is\b|\**+:)[\s:*]{0,9}+([^\n]{1,300}+)", re.IGNORECASE)
_FORMULA = re.compile(
    r"\$\$([^$]{1,300}+)\$\$|\$([^$\n]{1,300}+)\$(?!\d)|\\[(\[]((?:(?!\\[()\[\]]).){1,300}+)\\[)\]]", re.DOTALL
)


@functools.cache
def _worker() -> Worker:
    worker = Worker(f"{__name__}:_equivalent", preload="math_verify")
    atexit.register(worker.close)
    return worker


def _equivalent(gold: str, candidate: str, **_: Any) -> bool:
    """Runs in the worker."""
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off

    def read(text: str) -> list[Any]:
        # As LaTeX or not at all: its other reader would take any number out of a broken formula.
        boxed = "\\boxed{" + _E_NOTATION.sub(r"\1 \\times 10^{\2}", text) + "}"
        usual = LatexExtractionConfig().normalization_config
        # It drops a closing unit, and takes the t of 2t for one.
        normalisation = dataclasses.replace(usual, units=not re.search(r"[\d})+-][a-zA-Z]$", text.strip()))
        return parse(
            boxed,
            [LatexExtractionConfig(normalization_config=normalisation)],
            fallback_mode="no_fallback",
            parsing_timeout=None,
        )

    expected, found = read(gold), read(candidate)
    if not expected or not verify(expected, found, timeout_seconds=None):
        return False
    try:
        wanted, given = float(expected[0].doit()), float(found[0].doit())
    except (TypeError, ValueError, AttributeError, OverflowError):
        return True
    # It rounds to six decimal places, so all small numbers are the same to it.
    return max(abs(wanted), abs(given)) >= 0.01 or abs(wanted - given) <= 1e-4 * abs(wanted)


def _as_latex(text: str) -> str:
    return re.sub(r"√(\d++|[a-z])", r"\\sqrt{\1}", text).replace("°", "^\\circ")


def _differ_in_kind(gold: str, candidate: str) -> bool:
    """Finds what math-verify overlooks: a base, a word such as million, a set for a pair, an equation left unsolved."""
    bases, scales = ([re.findall(pattern, x) for x in (gold, candidate)] for pattern in (_BASE, _SCALE))
    unsolved = "=" not in gold and re.fullmatch(
        r"(?=[^=]*[a-z])(?=[^=]*[-+])[^=]*+= ?0", re.sub(r"\\[a-z]+", "", candidate)
    )
    set_for_pair = gold.startswith(("(", "\\left(")) and candidate.startswith(("\\{", "\\left\\{"))
    return bool((all(bases) and bases[0] != bases[1]) or scales[0] != scales[1] or unsolved or set_for_pair)


def equivalent(gold: str, candidate: str, timeout: float = 10) -> bool:
    if (number := number_in_words(gold)) is not None and number == number_in_words(candidate):
        return True
    gold, candidate = _as_latex(gold), _as_latex(candidate)
    if _differ_in_kind(gold, candidate):
        return False
    with _LOCK:
        return _worker().call({"gold": gold, "candidate": candidate}, timeout).value


def _distinct(spans: list[str]) -> list[str]:
    return list(dict.fromkeys(span.strip("$ ") for span in spans))


def gold_expression(answer: Any) -> str | None:
    """Returns the gold expression. A worked solution with several boxes needs them all."""
    text = as_text(answer)
    marked = marked_answers(text)
    gold = ", ".join(_distinct(marked or [text]))
    return gold if marked is not None and 0 < len(gold) <= MAX_ANSWER else None


@functools.lru_cache(maxsize=2**16)
def parses(expression: str) -> bool:
    try:
        return equivalent(expression, expression)
    except TimeoutError:
        return False


def readable_gold(answer: Any) -> str | None:
    gold = gold_expression(answer)
    return gold if gold and (gold_number(gold) is not None or parses(gold)) else None


def _is_list(gold: str) -> bool:
    """Whether a comma stands outside all brackets."""
    depth = 0
    for character in gold:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            return number_in_words(gold) is None
    return False


def _unmarked(text: str) -> str | None:
    """Returns what follows the last "the answer is", or else the last formula or number; or a reply that is a bare
    formula.
    """
    text = without_headings(text[-MAX_ANSWER:])
    claims = _CLAIM.findall(text)
    if claims:
        text = re.split(r"\.(?:\s|$)", claims[-1])[0]
    text, formulas = text.strip("*. \n"), list(_FORMULA.finditer(text))
    if formulas and not re.search(r"\d", formulas[-1].string[formulas[-1].end() :]):
        between = text[formulas[-2].end() if len(formulas) > 1 else 0 : formulas[-1].start()]
        hedged = len(formulas) > 1 and re.fullmatch(r"[, ]*+(?:(?:or|and)(?: maybe| perhaps)? ?)?", between)
        denied = between.endswith(("not ", "n't "))
        return None if denied or (hedged and "\n" not in text) else "".join(filter(None, formulas[-1].groups()))
    if "\n" not in text and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}+(?!\()|[^\x00-\u2fff]", text):
        return text
    number = last_number(text)
    return None if number is None else str(number)


def _is_right(gold: str, candidates: list[str], seconds: float) -> bool:
    if all(equivalent(gold, candidate, seconds) for candidate in candidates):
        return True
    return len(candidates) > 1 and _is_list(gold) and equivalent(gold, ", ".join(candidates), seconds)


def math_answer(
    completions: Sequence[Any],
    answer: Sequence[Any],
    *,
    strict: bool = False,
    seconds: float = 5.0,
    log_metric: Any = None,
    **_: Any,
) -> list[float]:
    """Gives 1 if every marked answer is mathematically the gold one.

    A comparison that takes over `seconds` scores 0.
    """
    scores, timeouts = [], 0
    for completion, golds in zip(completions, answer, strict=True):
        text, correct = after_thinking(completion_text(completion)), False
        marked = marked_answers(text)
        if marked == [] and not strict and (unmarked := _unmarked(text)):
            marked = [unmarked]
        try:
            expressions = filter(None, map(gold_expression, alternatives(golds) if marked else ()))
            correct = any(_is_right(gold, _distinct(marked or []), seconds) for gold in expressions)
        except TimeoutError:
            timeouts += 1
        scores.append(float(correct))
    if log_metric and timeouts:
        log_metric("timeouts", timeouts)
    return scores
