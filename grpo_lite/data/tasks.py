"""Generated tasks. Each is a fixed list of distinct problems: resuming a run depends on their staying the same."""

import itertools
import operator
import random
from collections.abc import Callable
from typing import Any

_NAMES = ("Ava", "Ben", "Chen", "Dina", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo")
_THINGS = ("apples", "books", "coins", "pens", "shells", "stamps", "marbles", "cards")
_STORIES = {
    operator.add: (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "There are {a} {things} in one box and {b} in another. How many {things} are there in all?",
    ),
    operator.sub: (
        "{name} has {a} {things} and gives away {b}. How many {things} does {name} have left?",
        "There are {a} {things} in a box. {name} takes out {b}. How many {things} are still in the box?",
    ),
}


def _pick(rng: random.Random, options: Any) -> Any:
    """By `random()` alone, the one method whose sequence Python promises to keep."""
    return options[int(rng.random() * len(options))]


def arithmetic() -> list[dict[str, Any]]:
    """One-step word problems with numbers under 30. No calculation occurs twice, in either order."""
    rng, rows = random.Random(0), []
    for (small, large), (operation, stories) in itertools.product(
        itertools.combinations(range(2, 30), 2), _STORIES.items()
    ):
        a, b = (small, large) if operation is operator.add and rng.random() < 0.5 else (large, small)
        question = _pick(rng, stories).format(name=_pick(rng, _NAMES), things=_pick(rng, _THINGS), a=a, b=b)
        rows.append({"question": question, "answer": str(operation(a, b))})
    return rows


def countdown() -> list[dict[str, Any]]:
    """Three or four numbers and a target that they can reach; `answer` is one way to reach it."""
    rng = random.Random(0)
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    rows: dict[tuple[float, ...], dict[str, Any]] = {}
    while len(rows) < 5000:
        numbers = [_pick(rng, range(1, 51)) for _ in range(_pick(rng, (3, 4)))]
        value, expression, whole = numbers[0], str(numbers[0]), True
        for number in numbers[1:]:
            sign = _pick(rng, "+-*/")
            value, expression = operations[sign](value, number), f"({expression} {sign} {number})"
            whole = whole and value == int(value)
        if whole and 1 <= value <= 100:
            numbers.sort()
            question = (
                f"Using each of the numbers {numbers} exactly once, and any of + - * / and brackets, "
                f"write an expression that equals {int(value)}."
            )
            row = {"question": question, "answer": expression[1:-1], "numbers": numbers, "target": int(value)}
            rows.setdefault((*numbers, value), row)
    return list(rows.values())


TASKS: dict[str, Callable[[], list[dict[str, Any]]]] = {"arithmetic": arithmetic, "countdown": countdown}
