"""Ten times the input should cost about ten times as much: rows of data, and text for the answer parsers.

python -m benchmarks.scaling
"""

import itertools
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

from grpo_lite import load_recipe, rewards
from grpo_lite.rewards import code, formulas
from grpo_lite.task.load import open_task

PIECES = ["\\boxed{", "}", "<answer>", "</answer>", "<think>", "####", "#", "\n", " ", "1", ",", "/", ".", "-", "("]
PIECES += ["`", "~", "[", "answer: 1 ", "1 and ", " than "]
PIECES += ["\\frac{", "answer is ", "A", "=", "*", "^", "\\text{", "$", "B) ", " or ", "²", "```", '"']


def load(folder: Path, rows: int, suffix: str, trace: bool) -> float:
    """Seconds, or with `trace` the peak MB of Python objects, for all that `check` does."""
    pairs = [(f"Ava has {n} apples and buys 7 more. How many has she now?", n + 7) for n in range(rows)]
    lines = [json.dumps({"question": q, "answer": a}) if suffix == "jsonl" else f"{q},{a}" for q, a in pairs]
    (path := folder / f"rows.{suffix}").write_text("question,answer\n" * (suffix == "csv") + "\n".join(lines), "utf-8")
    recipe, start = load_recipe("quickstart", [f"data.train={path}"]), time.perf_counter()
    if trace:
        tracemalloc.start()
    with open_task(recipe):
        pass
    result = tracemalloc.get_traced_memory()[1] / 2**20 if trace else time.perf_counter() - start
    tracemalloc.stop()
    return result


def parse(text: str) -> float:
    start = time.perf_counter()
    for reward in (rewards.numeric_answer, rewards.exact_match, rewards.multiple_choice):
        reward([text], ["1" if reward is rewards.numeric_answer else "A"])
    for reward in (rewards.answer_format, rewards.think_format, rewards.valid_json):
        reward([text])
    rewards.json_fields([text], [{"a": 1}])
    code.code_of(text)
    formulas.formula_in_prose(text, cut_off=False)
    rewards.countdown([text], [[1]], [1])
    return time.perf_counter() - start


def main() -> None:
    units = ["".join(pair) for pair in itertools.combinations_with_replacement(PIECES, 2)]
    slowest = sorted(units, key=lambda unit: parse(unit * (20_000 // len(unit))))[-3:]
    for unit in slowest:
        times = [parse(unit * (size // len(unit))) for size in (20_000, 200_000)]
        print(f"{unit!r} repeated: {times[0]:.3f} s for 20,000 characters, {times[1]:.3f} s for 200,000")
    with tempfile.TemporaryDirectory() as scratch:
        load(Path(scratch), 10, "csv", False)  # imports
        for suffix, trace in (("jsonl", False), ("csv", False), ("csv", True)):
            sizes = (10_000, 100_000) if trace else (100_000, 1_000_000)
            small, large = (load(Path(scratch), rows, suffix, trace) for rows in sizes)
            print(
                f"{suffix}: {small:.1f} for {sizes[0]:,} rows, {large:.1f} for ten times as many "
                f"({'MB' if trace else 'seconds'})"
            )


if __name__ == "__main__":
    main()
