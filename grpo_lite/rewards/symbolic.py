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
from grpo_lite.replies.reply import Reply, as_reply
from grpo_lite.rewards.answers import MAX_ANSWER, alternatives, answer_spans, gold_number, marked_answers
from grpo_lite.rewards.formulas import as_number, constant_sides, formula_in_prose, is_worked_out
from grpo_lite.rewards.numbers import number_in_words, only_number
from grpo_lite.rewards.units import has_unit, units_differ

_LOCK = threading.Lock()
_E_NOTATION = re.compile(r"(?<![\w.])(\d++(?:\.\d++)?)[eE]\+?(-?\d{1,4}+)(?![\w^])")
_SYMBOLS = str.maketrans({"°": "^\\circ", "∞": "\\infty ", "∪": "\\cup ", "²": "^2", "³": "^3"})
_BASE, _SCALE = r"\d_\{?(\d++)", r"thousand|[mb]illion|trillion"
_WORD = re.compile(r"\\(?:text|math|mbox)[a-z]{0,6}\{([a-z ]++)\}|((?=[a-z]*?[eiou])[a-z]{2,}+)", re.IGNORECASE)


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
        wanted, given = expected[0].doit().evalf(), found[0].doit().evalf()
        if not (wanted.is_Number and given.is_Number):
            return True
        # It rounds to six decimal places, so all small numbers are the same to it; and 10% is 10.
        scales = (1, 100, 0.01) if "%" in gold + candidate or "perc" in gold + candidate else (1,)
        return any(wanted == given or abs(wanted - scale * given) <= 1e-4 * abs(wanted) for scale in scales)
    except (TypeError, ValueError, AttributeError, OverflowError):
        return True


def _as_latex(text: str) -> str:
    text = re.sub(r"(?<=\\\\)\[[\d.]+(?:pt|e[mx]|mm)\]", "", text).replace("\\degree", "°")  # a matrix's spacing
    return re.sub(r"√(\d++|[a-z])", r"\\sqrt{\1}", text).translate(_SYMBOLS)


def _differ_in_kind(gold: str, candidate: str) -> bool:
    """Finds what math-verify overlooks: a base, a word such as million, a set for a pair, an equation left unsolved.

    It also takes a word for a product of its letters.
    """
    bases, scales = ([re.findall(pattern, x) for x in (gold, candidate)] for pattern in (_BASE, _SCALE))
    unsolved = "=" not in gold and re.fullmatch(
        r"(?=[^=]*[a-z])(?=[^=]*[-+])[^=]*+= ?0", re.sub(r"\\[a-z]+", "", candidate)
    )
    set_for_pair = gold.startswith(("(", "\\left(")) and candidate.startswith(("\\{", "\\left\\{"))
    words = [x[1] or x[2] for text in (gold, candidate) if (x := _WORD.fullmatch(text))]
    other_word = len(words) == 2 and words[0].strip().lower() != words[1].strip().lower()
    return bool(
        (all(bases) and bases[0] != bases[1]) or scales[0] != scales[1] or unsolved or set_for_pair or other_word
    )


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


def expression_spans(reply: Reply, strict: bool = False, question: str = "") -> list[str]:
    in_prose = functools.partial(formula_in_prose, cut_off=reply.cut_off, question=question)
    return _distinct(answer_spans(reply, None if strict else in_prose))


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


def _is_right(gold: str, candidates: list[str], question: str, seconds: float) -> bool:
    def matches(candidate: str) -> bool:
        is_answer = candidate == gold or (
            is_worked_out(gold, candidate, question) and not units_differ(gold, candidate)
        )
        is_with_unit = has_unit(candidate) and as_number(gold) is not None and as_number(gold) == only_number(candidate)
        sides = constant_sides(candidate) if as_number(gold) is None and "=" not in gold else []
        return is_answer and (is_with_unit or all(equivalent(gold, x, seconds) for x in (candidate, *sides)))

    return all(map(matches, candidates)) or (len(candidates) > 1 and _is_list(gold) and matches(", ".join(candidates)))


def math_answer(
    completions: Sequence[Any],
    answer: Sequence[Any],
    prompts: Sequence[Any] | None = None,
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
    for reply, golds, prompt in zip(map(as_reply, completions), answer, prompts or [""] * len(answer), strict=True):
        question, correct = prompt if isinstance(prompt, str) else prompt[-1]["content"], False
        spans = expression_spans(reply, strict, question)
        try:
            expressions = filter(None, map(gold_expression, alternatives(golds) if spans else ()))
            correct = any(_is_right(gold, spans, question, seconds) for gold in expressions)
        except TimeoutError:
            timeouts += 1
        scores.append(float(correct))
    if log_metric and timeouts:
        log_metric("timeouts", timeouts)
    return scores
