"""Rewards that read the text alone. Each scores 1 or 0, except the length penalty."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import regex as regex_library

from grpo_lite.base.text import as_text
from grpo_lite.rewards.answers import (
    Marker,
    after_thinking,
    alternatives,
    completion_text,
    final_number,
    final_text,
    gold_number,
    marked_answers,
)
from grpo_lite.rewards.choices import LETTERS, final_choice

Completions = Sequence[Any]


def _compare(
    completions: Completions, answer: Sequence[Any], read: Callable[[str], Any], read_gold: Callable[[Any], Any]
) -> list[float]:
    """Scores 1 where a completion matches its gold answer. A gold answer that cannot be read matches nothing."""
    golds = ({read_gold(item) for item in alternatives(gold)} - {None} for gold in answer)
    return [
        float(read(completion_text(completion)) in gold) for completion, gold in zip(completions, golds, strict=True)
    ]


def numeric_answer(completions: Completions, answer: Sequence[Any], *, strict: bool = False, **_: Any) -> list[float]:
    """Gives 1 if the final number equals the gold one, as exact fractions. `strict` asks for a marked answer."""
    return _compare(completions, answer, lambda text: final_number(text, strict), gold_number)


def exact_match(
    completions: Completions, answer: Sequence[Any], *, strict: bool = False, ignore_case: bool = True, **_: Any
) -> list[float]:
    """Gives 1 if the marked answer, or else the whole reply, is the gold text."""

    def read(text: str, strict: bool = strict) -> str | None:
        found = final_text(text, strict)
        return found.casefold() if found and ignore_case else found

    with_whole_lists = [[*gold, gold] if isinstance(gold, list) else gold for gold in answer]
    return _compare(completions, with_whole_lists, read, lambda gold: read(as_text(gold), False))


def multiple_choice(
    completions: Completions, answer: Sequence[Any], *, strict: bool = False, choices: str = LETTERS, **_: Any
) -> list[float]:
    """Gives 1 if the chosen letter is the gold one: marked, stated as "the answer is B", or opening the reply."""
    return _compare(
        completions,
        answer,
        lambda text: final_choice(text, strict, choices),
        lambda gold: final_choice(as_text(gold), False, choices),
    )


def answer_format(completions: Completions, *, marker: Marker = "any", **_: Any) -> list[float]:
    """Gives 1 if there is exactly one marked answer, and it is not empty."""

    def marked_once(text: str) -> bool:
        return len(marked_answers(text, marker=marker) or ()) == 1

    return [float(marked_once(after_thinking(completion_text(completion)))) for completion in completions]


def think_format(completions: Completions, *, answer_tags: bool = True, **_: Any) -> list[float]:
    """Gives 1 for `<think>...</think>` and then `<answer>...</answer>`, or any reply without `answer_tags`."""

    def well_formed(text: str) -> bool:
        tags = ["<think>", "</think>", *["<answer>", "</answer>"] * answer_tags]
        thinking, _, reply = text.partition("</think>")
        if any(text.count(tag) != 1 for tag in tags) or not thinking.startswith("<think>"):
            return False
        reply = reply.strip()
        if answer_tags and not (reply.startswith("<answer>") and reply.endswith("</answer>")):
            return False
        reply = reply.removeprefix("<answer>").removesuffix("</answer>")
        return bool(thinking.removeprefix("<think>").strip() and reply.strip())

    return [float(well_formed(completion_text(completion).strip())) for completion in completions]


def regex(
    completions: Completions, *, pattern: str, full: bool = False, log_metric: Any = None, **_: Any
) -> list[float]:
    """Gives 1 if `pattern` occurs in the completion, or with `full` matches all of it. A dot matches line ends too."""
    compiled = regex_library.compile(pattern, regex_library.DOTALL)
    scores, timeouts = [], 0
    for text in map(completion_text, completions):
        try:
            match = compiled.fullmatch(text.strip(), timeout=1) if full else compiled.search(text, timeout=1)
        except TimeoutError:
            match, timeouts = None, timeouts + 1
        scores.append(float(match is not None))
    if log_metric and timeouts:
        log_metric("timeouts", timeouts)
    return scores


def valid_json(completions: Completions, *, keys: Sequence[str] = (), **_: Any) -> list[float]:
    """Gives 1 if the reply, or the code fence that is all of it, is a JSON object or array; an object with `keys` if
    given.
    """

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    def valid(text: str) -> bool:
        if text.startswith("```") and text.endswith("```"):
            text = text[3:-3].removeprefix("json")
        try:
            value = json.loads(text, parse_constant=refuse)
        except (ValueError, RecursionError):
            return False
        return (isinstance(value, dict) and set(keys) <= value.keys()) or (isinstance(value, list) and not keys)

    return [float(valid(after_thinking(completion_text(completion)).strip())) for completion in completions]


def overlong_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int, buffer: int | None = None, **_: Any
) -> list[float]:
    """Gives DAPO's soft penalty: 0 up to `buffer` tokens (default a fifth) before `max_tokens`, falling to -1 there."""
    buffer = max(1, max_tokens // 5 if buffer is None else buffer)
    return [max(-1.0, min(0.0, (max_tokens - buffer - len(ids)) / buffer)) for ids in completion_ids]
