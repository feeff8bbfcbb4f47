"""The whole acceptance test on a GPU: offline, on random weights at real shapes.

    python -m benchmarks.gpu [--out gpu.json] [--parts NAME ...]

Each part runs in a process of its own, is stopped after 8 minutes, and adds its results to the file as it goes. So the
parts can be run by separate commands. The exit status is 1 if a part fails, which it does on any fallback, on a
shrunken plan and on memory over the budget. It is 2 if there is no GPU.

--rehearse runs the same code on a CPU, on tiny models. That finds import errors and the like; its figures mean nothing.
The largest model takes 15 GB in the temporary folder, which TMPDIR moves.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.results import Results
from grpo_lite.base.fallbacks import NO_FALLBACK
from grpo_lite.base.guard import start_guarded, stop_guarded

PART_SECONDS = 470
ROOT = Path(__file__).parents[2]


def run_part(name: str, out: Path, rehearse: bool) -> Results:
    results, start = Results(out, name), time.monotonic()
    results.begin(device="CPU (a rehearsal)" if rehearse else torch.cuda.get_device_name(), torch=torch.__version__)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", NO_FALLBACK: "1", "TRITON_INTERPRET": str(int(rehearse))}
    if rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.gpu.parts", name, str(out), folder, str(int(rehearse))]
        process = start_guarded(command, cwd=ROOT, env=environment)
        try:
            if status := process.wait(PART_SECONDS):
                results.add_problem(f"Its process ended with status {status}.")
        except subprocess.TimeoutExpired:
            results.add_problem(f"It was stopped after {PART_SECONDS} seconds.")
        finally:
            stop_guarded(process)
    results.end(seconds=round(time.monotonic() - start))
    return results


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="default: %(default)s")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="NAME", help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, on tiny models")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU; `grpo-lite doctor` may say why. To try this on a CPU, add --rehearse.\n")
    if problem := Results.problem_with(args.out):
        parser.exit(2, f"{problem} Give another file with --out.\n")

    parts = {}
    for name in args.parts:
        print(f"\n== {name}", flush=True)
        parts[name] = run_part(name, args.out.absolute(), args.rehearse).read()
    print()
    for name, part in parts.items():
        print(f"{part['status']:<8}{name} ({part['seconds']} s)", *part["problems"], part.get("skipped", ""))
    print(f"The figures are in {args.out}.")
    statuses = {part["status"] for part in parts.values()}
    return int("failed" in statuses or "passed" not in statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
