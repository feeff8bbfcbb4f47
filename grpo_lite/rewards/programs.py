"""`unit_tests`: a reply's Python against its row's tests, in sandboxes."""

import logging
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import psutil
from annotated_types import Ge, Gt

from grpo_lite.base.errors import InputError
from grpo_lite.rewards.answers import after_thinking, completion_text
from grpo_lite.rewards.cases import Cases, read_cases
from grpo_lite.sandbox.box import Box, Ended, Limits, Message
from grpo_lite.sandbox.choice import fresh_box, sandbox_name

log = logging.getLogger(__name__)

_FENCE = re.compile(r"```[ \t]*+(\w*+)[^\n`]*+\n((?:(?!```).)*+)(?:```)?", re.DOTALL)


def code_of(reply: str) -> str:
    """Returns the last Python block that defines something, since an example of its use often follows.

    Or else the last.
    """
    text = after_thinking(reply)
    blocks = [code for language, code in _FENCE.findall(text) if language.lower() in ("", "py", "python", "python3")]
    defining = [code for code in blocks if re.search(r"^[ \t]*+(def|class) ", code, re.MULTILINE)]
    bare = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return textwrap.dedent((defining or blocks or [bare])[-1]).strip("\n")


def workers() -> int:
    """Returns how many programs run at once: no more than the cores, so that a reply's time is its own."""
    process = psutil.Process()
    return min(8, len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1)


class _Run:
    """One reply's. Once its code has crashed or run out of time, every later test fails at once."""

    def __init__(self, code: str, limits: Limits) -> None:
        self.code, self.limits = code, limits
        self.ended: str | None = None

    def _ask(self, box: Box, message: Message) -> Message:
        try:
            return {} if self.ended else box.ask(message)
        except Ended as error:
            self.ended = str(error)
            return {}

    def statements(self, cases: Cases) -> list[bool] | None:
        """Returns whether each test passes, or None if the tests themselves cannot run."""
        failed = [False] * sum(cases.counted)
        with fresh_box(self.limits) as solution, fresh_box(self.limits) as checker:
            if self._ask(solution, {"do": "load", "code": self.code}) or self.ended:
                return failed
            try:
                message = checker.ask({"pieces": cases.pieces, "modules": sorted(cases.modules)})
                while "request" in message:
                    message = checker.ask({"reply": self._ask(solution, message["request"])})
            except Ended as error:  # the code can cause this, with an endless iterator
                self.ended = str(error)
                return failed
        if message["untestable"]:
            return None
        results = list(zip(message["passed"], cases.counted))
        prepared = message["used"] and all(passed for passed, counted in results if not counted)
        return [passed and prepared for passed, counted in results if counted]

    def pair(self, given: str, wanted: str) -> bool:
        if self.ended:
            return False
        with fresh_box(self.limits) as box:
            reply = self._ask(box, {"do": "run", "code": self.code, "input": given})
        return reply.keys() == {"printed"} and _lines(str(reply["printed"])) == _lines(wanted)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def unit_tests(
    completions: Sequence[Any],
    tests: Sequence[Any],
    test_setup_code: Sequence[Any] | None = None,
    *,
    partial: bool = False,
    seconds: Annotated[float, Gt(0)] = 5.0,
    memory_mb: Annotated[int, Ge(64)] = 512,
    log_metric: Any = None,
    **_: Any,
) -> list[float | None]:
    """Gives 1 if the reply's code passes all of its row's `tests`; with `partial`, the share that it passes."""
    if len(tests) != len(completions):
        raise InputError(f"unit_tests needs one entry of `tests` for each of its {len(completions)} completions.")
    sandbox_name()
    runs = [_Run(code_of(completion_text(completion)), Limits(seconds, memory_mb)) for completion in completions]

    def score(run: _Run, cases: Cases) -> float | None:
        if not run.code.strip():
            return 0.0
        if (results := run.statements(cases) if any(cases.counted) else []) is None:
            return None
        for given, wanted in cases.pairs:
            results.append((partial or all(results)) and run.pair(given, wanted))
        return sum(results) / len(results) if partial else float(all(results))

    setups = test_setup_code or [None] * len(runs)
    all_cases = [read_cases(*row) for row in zip(tests, setups, strict=True)]
    pool = ThreadPoolExecutor(workers())
    try:
        scores = list(pool.map(score, runs, all_cases))
    finally:
        pool.shutdown(cancel_futures=True)
    if None in scores:
        log.warning("Some tests hand the code a function or an object of their own. Those replies are not scored.")
    if log_metric and runs:
        log_metric("crashed_or_timed_out", sum(run.ended is not None for run in runs) / len(runs))
    return scores
