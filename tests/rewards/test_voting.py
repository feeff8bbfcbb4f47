"""A majority vote counts answers as the grader reads them, and never by whether they are right."""

import itertools
import json
import sqlite3
from types import SimpleNamespace

import pytest

from grpo_lite.data.rows import Row
from grpo_lite.recipe.schema import Reward
from grpo_lite.replies.reply import as_reply
from grpo_lite.rewards.catalogue import BUILTINS
from grpo_lite.rewards.reward_function import RewardFunction, RewardInput
from grpo_lite.rewards.voting import majority

QUESTION = "Ben is 43 and Tom is 77. How old is the younger one?"


def vote(name, gold, replies, args=None, **columns):
    grader = RewardFunction(name, Reward(name=name), args or {}, BUILTINS[name])
    inputs = [RewardInput(Row("line 1", QUESTION, gold, columns), as_reply(text), []) for text in replies]
    marks = [float(score == 1) for score in grader.score(inputs, SimpleNamespace())[0]]
    assert any(marks)
    return majority(grader, inputs, marks)


@pytest.fixture
def database(tmp_path):
    connection = sqlite3.connect(tmp_path / "shop.db")
    connection.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1), (2), (5);")
    connection.close()
    return {"database": str(tmp_path / "shop.db")}


def check_both_ways(name, args, many, few):
    """`many` and `few` are each a gold answer, followed by replies that give it in different words."""
    for replies in (many[1:] + few[1:], few[1:] + many[:0:-1]):
        assert vote(name, many[0], replies, args) == 1
        assert vote(name, few[0], replies, args) == 0


@pytest.mark.parametrize(
    ("name", "args", "many", "few"),
    [
        ("numeric_answer", {}, ["0.5", "#### 1/2", "It is 0.50.", "\\boxed{0.5}"], ["3", "3", "So 3."]),
        ("math_answer", {}, ["7", "The answer is 7.", "So we get $7$.", "\\boxed{x = 7}"], ["3", "3", "So 3."]),
        (
            "math_answer",
            {},
            ["\\frac{\\sqrt{2}}{2}", "\\boxed{\\dfrac{\\sqrt2}{2}}", "\\boxed{1/\\sqrt{2}}", "It is $2^{-1/2}$."],
            ["\\pi", "\\boxed{\\pi}", "It is $\\pi$."],
        ),
        ("exact_match", {}, ["Paris", "Paris", "paris.", "PARIS"], ["Rome", "Rome", "rome"]),
        ("exact_match", {"normalize": True}, ["Nile", "Nile", "The Nile", "Nile!"], ["Po", "Po", "the Po"]),
        ("multiple_choice", {"choices": "WXYZ"}, ["X", "X", "#### X", "The answer is X."], ["Y", "Y", "#### Y"]),
        ("json_fields", {}, ['{"a": 1}', '{"a": 1}', '{"a": 1.0}', '{"a": "1"}'], ['{"a": 2}'] * 3),
        ("json_fields", {}, ["[]", "[]", "[ ]", "None: []"], ['[{"a": 2}]'] * 3),
    ],
)
def test_an_answer_wins_in_any_spelling_whether_it_is_right_or_wrong(name, args, many, few):
    check_both_ways(name, args, many, few)


@pytest.mark.parametrize(("gold", "answers"), [("7", ["3+4", "7", "7"]), ("5 m", ["5", "5 cm", "5 m", "5 m"])])
def test_the_order_of_the_replies_does_not_matter(gold, answers):
    for order in itertools.permutations(answers):
        assert vote("math_answer", gold, [f"\\boxed{{{answer}}}" for answer in order]) == 1


def test_queries_agree_by_their_rows_and_one_that_fails_does_not_vote(database):
    many = ["SELECT 5", "SELECT MAX(x) FROM t", "SELECT x FROM t WHERE x > 2", "select max(x) from t"]
    check_both_ways("sql", database, many, ["SELECT 3", "SELECT COUNT(*) FROM t", "SELECT COUNT(x) FROM t"])
    assert vote("sql", "SELECT 5", [many[1], *["SELECT y FROM t"] * 2], database) == 1


def test_numbers_in_prose_agree_in_reasoning_gym():
    import reasoning_gym as library

    gold, key = library.create_dataset("leg_counting", seed=0, size=1)[0]["answer"], ["leg_counting", {}, 0, 1, 0]
    right, wrong = [gold, f"They have {gold}."], ["There are 1001 legs.", "So 1001.", "1001"]
    assert vote("reasoning_gym", gold, right + wrong, gym_entry=json.dumps(key)) == 0
    assert vote("reasoning_gym", gold, right + wrong[:1], gym_entry=json.dumps(key)) == 1


def test_programs_are_not_pooled_because_they_pass():
    grader = RewardFunction("tests", Reward(name="unit_tests"), {}, BUILTINS["unit_tests"])
    inputs = [RewardInput(Row("line 1", "q", None, {}), as_reply(f"```python\nx = {n}\n```"), []) for n in range(4)]
    assert majority(grader, inputs, [1.0, 1.0, 0.0, 0.0]) == 0.5


def test_countdown_counts_the_value_that_an_expression_reaches():
    replies = ["2 * 3", "3 * 2", "2 + 3", "3 + 2", "(2 + 3)"]
    assert [vote("countdown", None, replies, numbers=[2, 3], target=target) for target in (5, 6)] == [1, 0]


@pytest.mark.parametrize("name", ["numeric_answer", "math_answer"])
@pytest.mark.parametrize(
    ("reply", "args"),
    [("Ben is 43 and Tom is 77.", {}), ("No idea, sorry.", {}), ("It is 77.", {"strict": True})],
)
def test_a_reply_that_could_earn_nothing_does_not_vote(name, reply, args):
    assert vote(name, "43", [reply, reply, "#### 43"], args) == 1
