"""What runs inside a sandbox. It is sent there as text, so it imports only the standard library.

A reply's code and its tests run in separate sandboxes. The tests reach the code's functions through messages that hold
only plain data, so the code can neither read them, nor end them, nor bring its own `==`.
"""

from __future__ import annotations

import builtins
import io
import json
import os
import sys

TYPE_CHECKING = False  # importing `typing` would take as long as a test
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Message = dict[str, Any]

MAX_OUTPUT = 2**20  # characters that are kept of what code prints
CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
EXACT_NUMBERS = {"Fraction": "fractions", "Decimal": "decimal", "complex": "builtins"}
OPERATIONS: dict[str, Any] = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "getitem": lambda holder, key: holder[key],
    "setitem": lambda holder, key, value: holder.__setitem__(key, value),
    **{x.__name__: x for x in (getattr, setattr, len, bool, iter, next, str, int, float)},  # type: ignore[attr-defined]
}


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Encodes a value as JSON. What is not plain data stays where it is, and `refer` gives it a number."""
    if isinstance(value, int) and value.bit_length() > 4000:  # Python refuses to read very long decimals
        return ["int", hex(value)]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return ["dict", [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if EXACT_NUMBERS.get(type(value).__name__) == type(value).__module__:
        return [type(value).__name__, str(value)]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in CONTAINERS:
        return CONTAINERS[kind](decode(item, resolve) for item in content)
    if kind == "dict":
        return {decode(key, resolve): decode(item, resolve) for key, item in content}
    if kind in EXACT_NUMBERS:
        return getattr(__import__(EXACT_NUMBERS[kind]), kind)(content)
    readers: dict[str, Any] = {"bytes": bytes.fromhex, "int": lambda x: int(x, 16), "range": lambda x: range(*x)}
    return readers.get(kind, resolve)(content)


class Output(io.BytesIO):
    def write(self, data: Any) -> int:
        super().write(data[: max(0, MAX_OUTPUT - self.tell())])
        return len(data)

    def close(self) -> None:
        """Does nothing, since the output is read afterwards."""


def redirect(given: str = "") -> Output:
    printed = Output()
    sys.stdin = io.TextIOWrapper(io.BytesIO(given.encode()), "utf-8")
    sys.stdout = io.TextIOWrapper(printed, "utf-8", "replace", write_through=True)
    sys.stderr = io.TextIOWrapper(Output(), "utf-8", "replace")
    return printed


class Solution:
    """The side of the model's code."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"__name__": "__main__"}
        self.objects: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}

    def refer(self, value: Any) -> int:
        number = self.numbers.setdefault(id(value), len(self.numbers))
        self.objects[number] = value
        return number

    def answer(self, message: Message) -> Message:
        printed = redirect(message.get("input", ""))
        try:
            reply = getattr(self, message["do"])(message)
        except BaseException as error:
            known = next(x.__name__ for x in type(error).__mro__ if x.__module__ == "builtins")
            ended_well = isinstance(error, SystemExit) and not error.code and message["do"] == "run"
            reply = {} if ended_well else {"raised": known, "text": f"{type(error).__name__}: {error}"[:2000]}
        return reply | ({"printed": printed.getvalue().decode(errors="replace")} if message["do"] == "run" else {})

    def run(self, message: Message) -> Message:
        """Runs the code as a program. With `echo`, a closing expression is printed, as in a notebook."""
        code, last = message["code"], None
        if message.get("echo"):
            import ast

            code = ast.parse(code)
            if code.body and isinstance(code.body[-1], ast.Expr):
                last = compile(ast.Expression(code.body.pop().value), "<code>", "eval")  # type: ignore[attr-defined]
        exec(compile(code, "<code>", "exec", dont_inherit=True), self.names)
        if last and (value := eval(last, self.names)) is not None:
            print(repr(value))
        return {}

    def load(self, message: Message) -> Message:
        """Loads the code as a module, so that `if __name__ == "__main__"` does not run."""
        sys.modules["solution"] = module = type(sys)("solution")
        self.names = vars(module)
        return self.run(message)

    def look_up(self, message: Message) -> Message:
        if message["name"] not in self.names:
            raise NameError(message["name"])
        return {"value": encode(self.names[message["name"]], self.refer)}

    def operate(self, message: Message) -> Message:
        operands = decode(message["operands"], self.objects.__getitem__)
        value = OPERATIONS[message["name"]](*operands)
        return {"value": encode(value, self.refer), "operands": encode(operands, self.refer)}


class Lost(BaseException):
    """The code's sandbox has ended, or cannot be given what a test wants to give it."""


class Remote:
    """An object in the code's sandbox. It equals only itself."""

    _checker: Checker
    _number: int

    def __init__(self, checker: Checker, number: int) -> None:
        vars(self).update(_checker=checker, _number=number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._checker.operate("call", self, args, kwargs)


def _forward(name: str) -> Callable[..., Any]:
    return lambda remote, *others: remote._checker.operate(name, remote, *others)


for _name in OPERATIONS.keys() - {"call"}:
    setattr(Remote, f"__{_name}__", _forward(_name))


class Checker(dict):
    """The side of the tests, and their built-in names: one that they lack is looked for in the code."""

    def __init__(self, ask: Callable[[Message], Message], modules: list[str]) -> None:
        super().__init__(vars(builtins))
        self.ask, self.modules = ask, modules
        self.remotes: dict[int, Remote] = {}
        self.used = self.lost = self.untestable = False

    def __missing__(self, name: str) -> Any:
        """Python's own names and modules come first, so that the code cannot replace `abs` or `math`."""
        if name in self.modules:
            return __import__(name)
        self[name] = value = self._request({"do": "look_up", "name": name})[0]
        return value

    def operate(self, name: str, *operands: Any) -> Any:
        value, afterwards = self._request({"do": "operate", "name": name, "operands": encode(operands, self._refer)})
        for mine, changed in zip(operands[1], afterwards[1]) if name == "call" else ():  # as by a sort in place
            if isinstance(mine, list | dict | set) and mine != changed:
                mine.clear()
                mine.extend(changed) if isinstance(mine, list) else mine.update(changed)
        return value

    def _refer(self, value: Any) -> int:
        if not isinstance(value, Remote):
            self.lost = self.untestable = True
            raise Lost
        return value._number

    def _request(self, request: Message) -> tuple[Any, Any]:
        reply = self.ask({"request": request})["reply"]
        self.used = True
        try:
            kind = getattr(builtins, reply["raised"]) if "raised" in reply else None
            if kind is None:
                return decode(reply["value"], self._resolve), decode(reply.get("operands"), self._resolve)
            error = kind(reply["text"].partition(": ")[2]) if issubclass(kind, Exception) else Lost()
        except Exception:
            error = Lost()
        self.lost |= isinstance(error, Lost)
        raise error

    def _resolve(self, number: int) -> Remote:
        return self.remotes.setdefault(number, Remote(self, number))


def check(job: Message, ask: Callable[[Message], Message]) -> Message:
    """Runs each piece of the tests in turn, in one namespace."""
    redirect()
    if "random" in sys.modules or any("random" in piece for piece in job["pieces"]):
        __import__("random").seed(0)
    checker, passed = Checker(ask, job["modules"]), []
    names = {"__builtins__": checker, "__name__": "tests"}
    for piece in job["pieces"]:
        try:
            checker.lost = False
            exec(compile(piece, "<test>", "exec", dont_inherit=True), names)
            passed.append(not checker.lost)
        except BaseException:
            passed.append(False)
    return {"passed": passed, "used": checker.used, "untestable": checker.untestable}


def serve() -> None:
    """Answers over pipes, with one line of JSON for each message."""
    incoming, outgoing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    for stream in (0, 1):
        os.dup2(2, stream)

    def exchange(message: Message) -> Message:
        outgoing.write(json.dumps(message).encode() + b"\n")
        outgoing.flush()
        return json.loads(incoming.readline())

    message, solution = exchange({}), Solution()
    while True:
        message = exchange(check(message, exchange) if "pieces" in message else solution.answer(message))


class Stepwise:
    """Where a sandbox cannot wait for a message. The tests run again for each reply, with the earlier ones at hand."""

    def __init__(self) -> None:
        self.solution = Solution()
        self.received: list[Message] = []

    def answer(self, text: str) -> str:
        if "do" in (message := json.loads(text)):
            return json.dumps(self.solution.answer(message))
        self.received.append(message)
        job, *replies = self.received
        unanswered: list[Message] = []

        def ask(request: Message) -> Message:
            if not replies:
                unanswered.append(request)
                raise Lost
            return replies.pop(0)

        verdict = check(job, ask)
        return json.dumps(unanswered[0] if unanswered else verdict)
