"""The built-in rewards by name, with what each needs from the data and how it reads an answer."""

import inspect
import json
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pydantic
import regex

from grpo_lite import rewards
from grpo_lite.base.databases import database_file, schema_of
from grpo_lite.base.errors import InputError, suggest
from grpo_lite.base.text import as_text
from grpo_lite.replies.reply import Reply, as_reply
from grpo_lite.rewards import (
    answers,
    cases,
    choices,
    classifier,
    code,
    equations,
    fields,
    gym,
    judging,
    queries,
    symbolic,
)
from grpo_lite.sandbox.choice import sandbox_name

if TYPE_CHECKING:
    from grpo_lite.data.rows import Row

Args = dict[str, Any]

_BESIDE_TESTS = ("test_setup_code", "test_imports", "entry_point", "prompt")


@dataclass(frozen=True)
class Builtin:
    function: Callable[..., list[Any]]
    columns: tuple[str, ...] = ()
    # For rewards that judge correctness: the row's final answer as text (None if it cannot be read), ...
    gold: Callable[["Row", Args], str | None] | None = None
    # ... and a reply's, for a majority vote. If the reward needs the column `answer`, this must be fit to stand in it.
    vote: Callable[[Reply, "Row", Args], Hashable] = lambda reply, *_: answers.final_text(reply)
    optional_columns: tuple[str, ...] = ()
    slow: bool = False  # so it is worth scoring a group while others decode


def _first_readable(read: Callable[[str, Args], object]) -> Callable[["Row", Args], str | None]:
    def gold(row: "Row", args: Args) -> str | None:
        for text in row.golds or (row.answer or "",):
            if (found := read(text, args)) is not None:
                return str(found)
        return None

    return gold


_gold_number = _first_readable(lambda text, _: answers.gold_number(text))
_gold_expression = _first_readable(lambda text, _: symbolic.readable_gold(text))
_gold_text = _first_readable(lambda text, _: answers.final_text(as_reply(text)))
_gold_choice = _first_readable(
    lambda text, args: choices.final_choice(as_reply(text), choices=args.get("choices", choices.LETTERS))
)


def _gold_countdown(row: "Row", args: Args) -> str | None:
    """Returns the solution, or empty text if the puzzle is sound but comes without one."""
    goal = equations.puzzle(row.columns.get("numbers"), row.columns.get("target"))
    return goal and (row.answer if row.answer and equations.read_expression(row.answer) == goal else "")


def _gold_fields(row: "Row", args: Args) -> str | None:
    names = args.get("fields", ())
    gold = fields.gold_json(row.answer, {name: row.meant(name) for name in names}, names)
    return None if gold is None else json.dumps(gold, ensure_ascii=False, default=str)


def tests_problem(row: "Row") -> str | None:
    try:
        cases.read_cases(*map(row.columns.get, ("tests", *_BESIDE_TESTS)))
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _gold_tests(row: "Row", args: Args) -> str | None:
    """Returns empty text if the tests are sound, since they come without a solution."""
    return None if tests_problem(row) else ""


def query_problem(row: "Row", args: Args) -> str | None:
    problems = (
        queries.problem_with_gold(x, args["database"], row.columns.get("db_id")) for x in row.golds or [row.answer]
    )
    return next(filter(None, problems), None)


def _gold_query(row: "Row", args: Args) -> str | None:
    return None if query_problem(row, args) else queries.gold_query(row.golds[0] if row.golds else row.answer)


def _gold_of_gym(row: "Row", args: Args) -> str | None:
    """Returns empty text for a task that has many solutions and gives none."""
    return (row.answer or "") if row.columns.get("gym_entry") else None


def _vote_number(reply: Reply, row: "Row", args: Args) -> str | None:
    return next(iter(answers.number_spans(reply)), None)


def _vote_expression(reply: Reply, row: "Row", args: Args) -> str:
    return ", ".join(symbolic.expression_spans(reply))


def _vote_choice(reply: Reply, row: "Row", args: Args) -> str | None:
    return choices.final_choice(reply, choices=args.get("choices", choices.LETTERS))


def _vote_countdown(reply: Reply, row: "Row", args: Args) -> Hashable:
    return equations.final_expression(reply, args.get("strict", False))


def _vote_program(reply: Reply, row: "Row", args: Args) -> str | None:
    return code.code_of(reply.content)


def _vote_fields(reply: Reply, row: "Row", args: Args) -> str | None:
    found = fields.stated_json(reply, is_list=(_gold_fields(row, args) or "").startswith("["))
    return None if found is None else json.dumps(found)


def _vote_query(reply: Reply, row: "Row", args: Args) -> str | None:
    return queries.query_of(reply)


def _vote_of_gym(reply: Reply, row: "Row", args: Args) -> str | None:
    return gym.stated_answer(reply, row.answer, as_text(row.prompt))


def _environment(environment_reward: list[float | None], **_: Any) -> list[Any]:
    return environment_reward


BUILTINS = {
    "numeric_answer": Builtin(rewards.numeric_answer, ("answer",), _gold_number, _vote_number),
    "math_answer": Builtin(rewards.math_answer, ("answer",), _gold_expression, _vote_expression),
    "exact_match": Builtin(rewards.exact_match, ("answer",), _gold_text),
    "multiple_choice": Builtin(rewards.multiple_choice, ("answer",), _gold_choice, _vote_choice),
    "countdown": Builtin(rewards.countdown, ("numbers", "target"), _gold_countdown, _vote_countdown),
    "unit_tests": Builtin(rewards.unit_tests, ("tests",), _gold_tests, _vote_program, _BESIDE_TESTS, slow=True),
    "json_fields": Builtin(rewards.json_fields, ("answer",), _gold_fields, _vote_fields),
    "sql": Builtin(rewards.sql, ("answer",), _gold_query, _vote_query, ("db_id",)),
    "reasoning_gym": Builtin(rewards.reasoning_gym, ("gym_entry",), _gold_of_gym, _vote_of_gym),
    "judge": Builtin(rewards.judge, slow=True),
    "answer_format": Builtin(rewards.answer_format),
    "think_format": Builtin(rewards.think_format),
    "regex": Builtin(rewards.regex),
    "valid_json": Builtin(rewards.valid_json),
    "overlong_penalty": Builtin(rewards.overlong_penalty),
    "reward_model": Builtin(rewards.reward_model),
    "environment": Builtin(_environment),
}


def is_pass_or_fail(name: str) -> bool:
    """Whether a reward is known to give 1 at best and 0 at worst. Nothing is known of a user's scale."""
    return name in BUILTINS and name not in ("overlong_penalty", "reward_model", "environment")


def options(name: str) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(BUILTINS[name].function).parameters
    return {key: p for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY and key != "log_metric"}


def checked_args(name: str, args: Args, max_new_tokens: int) -> Args:
    if name not in BUILTINS:
        raise InputError(f"Unknown reward '{name}'. {suggest(name, BUILTINS)} Name your own as file.py:function.")
    known = options(name)
    args = ({"max_tokens": max_new_tokens} if "max_tokens" in known else {}) | args
    for key, value in args.items():
        if key not in known:
            raise InputError(f"Reward {name} has no option '{key}'. {suggest(key, known)}")
        try:
            args[key] = pydantic.TypeAdapter(known[key].annotation).validate_python(value)
        except pydantic.ValidationError as error:
            raise InputError(f"Reward {name}, args.{key}: {error.errors()[0]['msg']} (got {value!r}).") from None
    if missing := [key for key, parameter in known.items() if parameter.default is parameter.empty and key not in args]:
        raise InputError(f"Reward {name} needs args.{missing[0]}.")
    if name == "reward_model":
        classifier.check_classifier(args["model"], args.get("label"))
    if name == "unit_tests":
        sandbox_name()
    if name == "sql" and not os.path.isdir(args["database"]):
        try:
            schema_of(database_file(args["database"]))
        except InputError as error:
            raise InputError(f"Reward sql: {error}.") from None
    if name == "judge":
        judging.checks_of(args["rubric"])
    if args.get("json_schema"):
        fields.checked_schema(args["json_schema"])
    if name == "multiple_choice" and not regex.fullmatch("[A-Z0-9]+", args.get("choices", "A")):
        raise InputError("Reward multiple_choice, args.choices: give capital letters or digits, such as ABCD.")
    try:
        regex.compile(args.get("pattern", ""))
    except regex.error as error:
        raise InputError(f"Reward {name}, args.pattern: not a regular expression ({error}).") from None
    return args
