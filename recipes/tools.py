"""The tools of the built-in recipes."""

import ast
import operator
from fractions import Fraction

from grpo_lite.data.tasks import room_of

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def find_room(guest: int) -> int:
    """Finds a guest's room.

    Args:
        guest: Their number.
    """
    return room_of(guest)


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers with + - * / and brackets, such as (3 + 4.5) * 2.
    """
    result = _value(ast.parse(expression.strip(), mode="eval").body)  # parsed, never run
    return str(result if result.denominator == 1 else round(float(result), 6))


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
        return _OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    raise ValueError("use only numbers, + - * / and brackets")
