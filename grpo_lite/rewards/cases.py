"""A row's `tests`, in any of the forms that data sets have. They are parsed here, and run only in a sandbox."""

import ast
import sys
from dataclasses import dataclass, field
from typing import Any

from grpo_lite.base.text import as_text
from grpo_lite.data.cells import structured

_UNITTEST = """
def _run(case):
    result = __import__("unittest").TestResult()
    suite = __import__("unittest").TestSuite([case])
    suite.run(result)
    assert result.wasSuccessful()
_run({}({!r}))
"""


@dataclass
class Cases:
    pieces: list[str] = field(default_factory=list)  # of Python, to be run in turn
    counted: list[bool] = field(default_factory=list)  # whether a piece is a test, or only prepares for some
    modules: set[str] = field(default_factory=set)  # of the standard library, that they use as `math.`
    pairs: list[tuple[str, str]] = field(default_factory=list)  # a program's input, and what it should print

    def add(self, piece: str, counted: bool) -> None:
        self.pieces.append(piece)
        self.counted.append(counted)


def read_cases(tests: Any, setup: Any = None) -> Cases:
    """Raises ValueError, with the reason."""
    tests, cases = structured(tests, any_list=True), Cases()
    if isinstance(tests, dict) and {"inputs", "outputs"} <= tests.keys() and not tests.get("fn_name"):
        tests = [
            {"input": given, "output": wanted} for given, wanted in zip(tests["inputs"], tests["outputs"], strict=True)
        ]
    statements: list[ast.stmt] = []
    for item in (as_text(setup), *(tests if isinstance(tests, list | tuple) else [tests])):
        if isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("input", "output")):
            cases.pairs.append((item["input"], item["output"]))
        elif not isinstance(item, str):
            raise ValueError('tests should be Python, or objects with the texts "input" and "output"')
        else:
            try:
                statements += ast.parse(item.strip()).body
            except (SyntaxError, RecursionError, MemoryError) as error:
                raise ValueError(f"a test is not valid Python ({error})") from None
    _add_statements(cases, statements)
    if not cases.pairs and not any(cases.counted):
        raise ValueError(
            "the tests assert nothing. If they define a function such as `check`, add the line that calls it"
        )
    return cases


def _asserts(node: ast.AST, through: set[str]) -> bool:
    """Itself, or by calling one of those functions."""
    return any(
        isinstance(x, ast.Assert | ast.Raise)
        or (isinstance(x, ast.Name) and x.id in through)
        or (isinstance(x, ast.Attribute) and x.attr.startswith("assert"))
        for x in ast.walk(node)
    )


def _add_statements(cases: Cases, statements: list[ast.stmt]) -> None:
    """Functions and `unittest` methods named test* are called, as pytest would, unless the program does that."""
    statements = [inner for x in statements for inner in (x.body if _is_main_guard(x) else [x])]  # type: ignore[attr-defined]
    statements = [x for x in statements if not ast.unparse(x).startswith(("unittest.main(", "pytest.main("))]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    named = {node.id for node in nodes if isinstance(node, ast.Name)}
    statements = [x for x in statements if _is_needed(x, named)]
    holders = (node.value for node in nodes if isinstance(node, ast.Attribute))
    cases.modules = {x.id for x in holders if isinstance(x, ast.Name)} & sys.stdlib_module_names
    checkers: set[str] = set()
    calls = []
    for statement in statements:
        defines = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        cases.add(ast.unparse(statement), counted=not defines and _asserts(statement, checkers))
        if isinstance(statement, ast.FunctionDef) and _asserts(statement, checkers):
            checkers.add(statement.name)
            if statement.name.startswith("test") and statement.name not in named and not statement.args.args:
                calls.append(f"{statement.name}()")
        elif isinstance(statement, ast.ClassDef) and any("TestCase" in ast.unparse(x) for x in statement.bases):
            methods = (x.name for x in statement.body if isinstance(x, ast.FunctionDef) and x.name.startswith("test"))
            calls += [_UNITTEST.format(statement.name, method) for method in methods]
    for call in calls:
        cases.add(call, counted=True)


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _is_needed(statement: ast.stmt, named: set[str]) -> bool:
    """The reply's names need no import. Of other packages, only one that is never used can be let pass."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return True
    modules = [statement.module or ""] if isinstance(statement, ast.ImportFrom) else [x.name for x in statement.names]
    if not (foreign := {module.partition(".")[0] for module in modules} - sys.stdlib_module_names):
        return True
    is_reply = (
        isinstance(statement, ast.ImportFrom) and foreign == {"solution"} and not any(x.asname for x in statement.names)
    )
    if not is_reply and any((x.asname or x.name).partition(".")[0] in {*named, "*"} for x in statement.names):
        raise ValueError(f"the tests use {min(foreign)}, and the sandbox has only the standard library")
    return False
