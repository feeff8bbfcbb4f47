"""Rewards that read the text alone. Each scores 1 or 0, except the length penalty."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import regex as regex_library

from grpo_lite.base.text import as_text
from grpo_lite.replies.reply import THINKING, Reply, as_reply
from grpo_lite.rewards.answers import (
    Marker,
    agreed,
    alternatives,
    final_text,
    gold_spans,
    marked_answers,
    number_spans,
    questions_in,
)
from grpo_lite.rewards.choices import LETTERS, final_choice
from grpo_lite.rewards.fences import unfenced
from grpo_lite.rewards.numbers import only_number, stated_number
from grpo_lite.rewards.units import units_differ

Completions = Sequence[Any]


def _compare(
    completions: Completions, answer: Sequence[Any], read: Callable[[Reply], Any], read_gold: Callable[[Reply], Any]
) -> list[float]:
    """Scores 1 where a completion matches its gold answer. A gold answer that cannot be read matches nothing."""
    golds = ({read_gold(as_reply(as_text(item))) for item in alternatives(gold)} - {None} for gold in answer)
    return [float(read(as_reply(completion)) in gold) for completion, gold in zip(completions, golds, strict=True)]


def numeric_answer(
    completions: Completions,
    answer: Sequence[Any],
    prompts: Sequence[Any] | None = None,
    *,
    strict: bool = False,
    **_: Any,
) -> list[float]:
    """Gives 1 if the final number equals the gold one, as exact fractions. `strict` asks for a marked answer."""

    def is_right(given: list[str], gold: list[str]) -> bool:
        number = agreed(gold, only_number)
        return number is not None and number == agreed(given, stated_number) and not units_differ(gold[-1], given[-1])

    asked = zip(map(as_reply, completions), questions_in(prompts, len(completions)), strict=True)
    spans = (number_spans(reply, strict, question) for reply, question in asked)
    return [
        float(any(is_right(given, gold_spans(gold)) for gold in alternatives(golds)))
        for given, golds in zip(spans, answer, strict=True)
    ]


def exact_match(
    completions: Completions,
    answer: Sequence[Any],
    *,
    strict: bool = False,
    ignore_case: bool = True,
    normalize: bool = False,
    **_: Any,
) -> list[float]:
    """Gives 1 if the marked answer, or else the whole reply, is the gold text.

    `normalize` ignores punctuation and English articles, as SQuAD's measure does, but no sign or decimal point.
    """

    def read(reply: Reply, strict: bool = strict) -> str | None:
        if (found := final_text(reply, strict)) and normalize:
            words = regex_library.sub(
                r"(?i)\b(?:a|an|the)\b", " ", regex_library.sub(r"\p{P}(?!\d)", "", found)
            ).split()
            found = " ".join(words) or found
        return found.casefold() if found and ignore_case else found

    with_whole_lists = [[*gold, gold] if isinstance(gold, list) else gold for gold in answer]
    return _compare(completions, with_whole_lists, read, lambda gold: read(gold, False))


def multiple_choice(
    completions: Completions, answer: Sequence[Any], *, strict: bool = False, choices: str = LETTERS, **_: Any
) -> list[float]:
    """Gives 1 if the chosen letter is the gold one: marked, stated as "the answer is B", or opening the reply."""
    return _compare(
        completions,
        answer,
        lambda reply: final_choice(reply, strict, choices),
        lambda gold: final_choice(gold, False, choices),
    )


def answer_format(completions: Completions, *, marker: Marker = "any", **_: Any) -> list[float]:
    """Gives 1 if there is exactly one marked answer, and it is not empty."""

    def marked_once(text: str) -> bool:
        return len(marked_answers(text, marker=marker) or ()) == 1

    return [float(marked_once(as_reply(completion).content)) for completion in completions]


def think_format(completions: Completions, *, answer_tags: bool = True, **_: Any) -> list[float]:
    """Gives 1 for thinking and then `<answer>...</answer>`, or any reply without `answer_tags`."""

    def well_formed(reply: Reply) -> bool:
        text, rest = reply.text.strip(), reply.content.strip()
        markers = next((pair for pair in THINKING.items() if text.startswith(pair[0])), ())
        tags = [*markers, *["<answer>", "</answer>"] * answer_tags]
        if not (markers and reply.thinking) or any(text.count(tag) != 1 for tag in tags):
            return False
        if answer_tags and not (rest.startswith("<answer>") and rest.endswith("</answer>")):
            return False
        return bool(rest.removeprefix("<answer>").removesuffix("</answer>").strip())

    return [float(well_formed(as_reply(completion))) for completion in completions]


def regex(
    completions: Completions, *, pattern: str, full: bool = False, log_metric: Any = None, **_: Any
) -> list[float]:
    """Gives 1 if `pattern` occurs in the completion, or with `full` matches all of it. A dot matches line ends too."""
    compiled = regex_library.compile(pattern, regex_library.DOTALL)
    scores, timeouts = [], 0
    for text in (as_reply(completion).text for completion in completions):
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
        try:
            value = json.loads(text, parse_constant=refuse)
        except (ValueError, RecursionError):
            return False
        return (isinstance(value, dict) and set(keys) <= value.keys()) or (isinstance(value, list) and not keys)

    return [float(valid(unfenced(as_reply(completion).content))) for completion in completions]


def overlong_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_tokens: int, buffer: int | None = None, **_: Any
) -> list[float]:
    """Gives DAPO's soft penalty: 0 up to `buffer` tokens (default a fifth) before `max_tokens`, falling to -1 there."""
    buffer = max(1, max_tokens // 5 if buffer is None else buffer)
    return [max(-1.0, min(0.0, (max_tokens - buffer - len(ids)) / buffer)) for ids in completion_ids]
