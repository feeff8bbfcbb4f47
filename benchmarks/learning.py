"""Does a small recipe learn? Runs the real command for each loss and seed, and tabulates the runs.

python -m benchmarks.learning --seeds 0 1 2
python -m benchmarks.learning --losses dapo dr_grpo sapo
python -m benchmarks.learning --recipe quickstart-tools
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from grpo_lite.report.warning_signs import all_findings, mean
from grpo_lite.run.folder import EVALUATIONS, METRICS, RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--losses", nargs="+", default=["grpo"])
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--head", choices=["dense", "int8"], default="dense")
    args = parser.parse_args()
    print("| Loss | Seed | Reward, first and last 3 steps | Held-out accuracy | 95% interval | Minutes | Warnings |")
    for loss in args.losses:
        for seed in args.seeds:
            folder, start = RunFolder(args.out / f"{args.recipe}-{loss}-{args.head}-{seed}"), time.perf_counter()
            settings = ["--set", f"loss.type={loss}", "--set", f"train.seed={seed}", "--set", f"model.head={args.head}"]
            command = [sys.executable, "-m", "grpo_lite", "train", args.recipe, "--out", str(folder.path), *settings]
            subprocess.run(command, check=True, stdout=sys.stderr)
            history, result = folder.read(METRICS), json.loads((folder.path / "eval.json").read_bytes())
            warnings = all_findings(history, folder.read(EVALUATIONS), folder.recipe().rollout.max_new_tokens)
            print(
                f"| {loss} | {seed} | {mean(history[:3], 'reward'):.2f} to {mean(history[-3:], 'reward'):.2f} "
                f"| {result['before']['accuracy']:.0%} to {result['after']['accuracy']:.0%} "
                f"| {100 * result['gain']['low']:+.0f} to {100 * result['gain']['high']:+.0f} "
                f"| {(time.perf_counter() - start) / 60:.1f} | {', '.join(warnings) or 'none'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
