"""`numeric_answer` on every worked solution of GSM8K. Exits with 1 if it grades any wrongly.

python -m benchmarks.grading train.jsonl test.jsonl
"""

import json
import sys
from pathlib import Path

from grpo_lite.rewards import numeric_answer


def main(files: list[str]) -> int:
    golds = [json.loads(line)["answer"] for file in files for line in Path(file).read_bytes().splitlines()]
    parts = [(work, int(number.replace(",", ""))) for work, number in (gold.split("####") for gold in golds)]
    mistakes = {
        "the solution itself": numeric_answer(golds, golds).count(0),
        "its bare number": numeric_answer([str(number) for _, number in parts], golds).count(0),
        "the next number": numeric_answer([f"{work}#### {number + 1}" for work, number in parts], golds).count(1),
    }
    print(f"Graded wrongly, of {len(golds):,} each: {mistakes}")
    return int(any(mistakes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
