"""MBPP's reference solutions through `unit_tests`, and a batch of endless loops.

python -m benchmarks.sandbox --data mbpp.jsonl
"""

import argparse
import json
import math
import time
from pathlib import Path

from grpo_lite.rewards.programs import unit_tests, workers
from grpo_lite.sandbox.choice import sandbox_name

LOOPS, SECONDS = 8, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    rows = [json.loads(line) for line in parser.parse_args().data.read_text(encoding="utf-8").splitlines()]
    print(f"{sandbox_name()}, {workers()} at a time")

    started = time.perf_counter()
    columns = {name: [row[name] for row in rows] for name in ("test_list", "test_setup_code")}
    scores = unit_tests([row["code"] for row in rows], columns["test_list"], columns["test_setup_code"])
    each = 1000 * (time.perf_counter() - started) / len(rows)
    print(f"{scores.count(1)} of {len(rows)} pass, at {each:.0f} ms each.")
    print("Failing:", [row["task_id"] for row, score in zip(rows, scores) if score != 1])

    started = time.perf_counter()
    scores = unit_tests(["while True: pass"] * LOOPS, ["assert f()"] * LOOPS, seconds=SECONDS)
    stated = math.ceil(LOOPS / workers()) * SECONDS
    print(
        f"{LOOPS} endless loops earn {sum(filter(None, scores))} in {time.perf_counter() - started:.2f} s; their "
        f"limits add up to {stated} s."
    )


if __name__ == "__main__":
    main()
