"""`reasoning_gym`: each row is scored by its own task's scorer, in a process where no reply can be run as code.

Several scorers pass a reply to `eval`, or to sympy's `parse_expr`, which calls that. The second is replaced by a reader
of formulas. And whichever scorer it is, an audit hook refuses to run any text that is not from the row itself.
"""

import ast
import atexit
import functools
import operator
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from annotated_types import Gt

from grpo_lite.base.process import Worker
from grpo_lite.base.text import as_text
from grpo_lite.data.gym_rows import entry_of, gym_worker
from grpo_lite.replies.reply import Reply, as_reply
from grpo_lite.rewards.answers import agreed, marked_answers, number_spans, questions_in
from grpo_lite.rewards.fences import unfenced

_LOCK = threading.Lock()
_FUNCTIONS = r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs"
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
LARGEST_EXPONENT = 100


def stated_answer(reply: Reply, gold: Any = None, question: str = "") -> str | None:
    """Returns what is tagged or boxed, or else the whole reply. `####` marks nothing here, as grids are made of it."""
    text = reply.content
    if "<answer>" in text:
        spans = [part.partition("</answer>") for part in text.split("<answer>")[1:]]
        return agreed([span if closing else "" for span, closing, _ in spans], lambda span: span.strip() or None)
    if boxed := marked_answers(text, marker="boxed"):
        return agreed(boxed, str)
    is_whole_number = re.compile(r"-?\d+").fullmatch
    if is_whole_number(as_text(gold)):
        number = agreed(number_spans(reply, question=question), str.strip)
        if number and is_whole_number(number):
            return number
    return None if reply.cut_off else unfenced(text).strip() or None


def reasoning_gym(
    completions: Sequence[Any],
    gym_entry: Sequence[str | None],
    answer: Sequence[Any] | None = None,
    prompts: Sequence[Any] | None = None,
    *,
    partial: bool = False,
    seconds: Annotated[float, Gt(0)] = 10.0,
    **_: Any,
) -> list[float | None]:
    """Returns 1 for a full score from the task's scorer. With `partial`, a lower one is kept, and otherwise it is 0."""
    scores: list[float | None] = []
    golds, questions = answer or [None] * len(completions), questions_in(prompts, len(completions))
    for completion, key, gold, question in zip(completions, gym_entry, golds, questions, strict=True):
        text = stated_answer(as_reply(completion), gold, question)
        score = _ask(key, text, seconds) if key and text else 0.0
        scores.append(None if not key else 1.0 if score >= 1 else max(score, 0.0) * partial)
    return scores


@functools.cache
def _worker() -> Worker:
    worker = gym_worker(f"{__name__}:_score")
    atexit.register(worker.close)
    return worker


def _ask(key: str, text: str, seconds: float) -> float:
    with _LOCK:
        _worker().call({"key": key, "text": None}, 600)  # making the entry does not count against the reply
        try:
            return _worker().call({"key": key, "text": text}, seconds).value
        except TimeoutError:
            return 0.0


# What follows runs in the worker.


class _Guard:
    def __init__(self) -> None:
        self.trusted: set[str] | None = None  # while a reply is being scored, the texts that may be run
        self.source = ""  # that was last compiled
        sys.addaudithook(self.audit)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.trusted is None or event not in ("compile", "exec"):
            return
        if event == "compile":
            self.source = arguments[0].decode(errors="replace") if isinstance(arguments[0], bytes) else ""
        elif arguments[0].co_filename.startswith("<") and self.source.strip() not in self.trusted:
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(name.startswith("<frozen importlib") for name in callers):  # modules write code as they load
                raise PermissionError("a reply is never run")


@functools.cache
def _guard() -> _Guard:
    from sympy.parsing.sympy_parser import parse_expr

    for name, module in list(sys.modules.items()):
        if (name == "sympy" or name.startswith("reasoning_gym")) and vars(module).get("parse_expr") is parse_expr:
            vars(module)["parse_expr"] = read_formula
    return _Guard()


def read_formula(text: str, local_dict: dict[str, Any] | None = None) -> Any:
    """Builds a sympy expression from numbers, variables, arithmetic and elementary functions."""
    import sympy

    names = {"E": sympy.E, "pi": sympy.pi} | (local_dict or {})

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                return sympy.Number(value)
            case ast.Name(name):
                return names.get(name, sympy.Symbol(name))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -build(operand) if isinstance(sign, ast.USub) else build(operand)
            case ast.BinOp(left, ast.Pow(), right):
                if (exponent := build(right)).is_number and abs(exponent) > LARGEST_EXPONENT:
                    raise ValueError("too large a power")
                return build(left) ** exponent
            case ast.BinOp(left, kind, right) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)](build(left), build(right))
            case ast.Call(ast.Name(name), arguments, []) if re.fullmatch(_FUNCTIONS, name):
                return getattr(sympy, name)(*map(build, arguments))
        raise ValueError("not a formula")

    return build(ast.parse(text.strip(), mode="eval").body)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        for inner in value.values():
            yield from _texts_in(inner)


def _score(_: object, key: str, text: str | None) -> float:
    guard, (dataset, entry) = _guard(), entry_of(key)
    if text is None:
        return 0.0
    guard.trusted = set(_texts_in(entry)) - {""}
    try:
        return float(dataset.score_answer(text, entry))
    except Exception:  # some scorers raise on a reply of the wrong shape
        return 0.0
    finally:
        guard.trusted = None
