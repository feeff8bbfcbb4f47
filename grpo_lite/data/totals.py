"""Finding the rows that a spreadsheet's owner added to sum up a column. They are not questions."""

import math
import re
from collections.abc import Sequence
from typing import Any

_LABEL = re.compile(r"((grand|sub)[ -]?)?totals?|sum|average|avg|mean|count|summe|gesamt|totale?|somme|итого|合计|合計")


def total_rows(rows: Sequence[tuple[Any, str | None]]) -> set[int]:
    """Given each row's prompt and answer, returns the places of the totals.

    A total is known by its label, or in any language as a last row of one word that holds the sum of the others.
    """
    words = {at: prompt.strip(" :").casefold() for at, (prompt, _) in enumerate(rows) if _is_label(prompt)}
    if 2 * len(words) > len(rows):  # the questions themselves are single words
        return set()
    totals = {at for at, word in words.items() if _LABEL.fullmatch(word) and not math.isnan(_number(rows[at][1]))}
    if len(rows) > 3 and len(rows) - 1 in words:
        *others, last = (_number(answer) for _, answer in rows)
        if math.isclose(sum(others), last):
            totals.add(len(rows) - 1)
    return totals


def _is_label(prompt: Any) -> bool:
    return (
        isinstance(prompt, str) and len(prompt) < 16 and bool(re.fullmatch(r"\s*[^\W\d]+([ -][^\W\d]+)?[ :]*", prompt))
    )


def _number(answer: str | None) -> float:
    try:
        return float((answer or "").strip("$€£% ").replace(",", ""))
    except ValueError:
        return math.nan
