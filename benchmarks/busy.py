"""How much other programs slow a step on a CPU, by how long torch's idle threads spin.

python -m benchmarks.busy --spins 300000 1000 ours
"""

import argparse
import os
import subprocess
import sys
import tempfile

import grpo_lite

SETTINGS = ["eval.limit=0", "train.steps=4", "train.prompts_per_step=2", "rollout.max_new_tokens=24"]
SETTINGS += ["loss.skip_flat_groups=false", "runtime.device=cpu"]  # so that all steps do the same work


def measure(programs: int) -> None:
    """Three steps alone, of which the first warms up, and then one beside the programs."""
    seconds, others = [], []

    def on_step(metrics: dict) -> None:
        seconds.append(metrics["step_time"])
        if metrics["step"] == 3:
            others.extend(subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(programs))
        if metrics["step"] == 4:
            stop(others)

    try:
        with tempfile.TemporaryDirectory() as scratch:
            grpo_lite.train("quickstart", f"{scratch}/run", overrides=SETTINGS, on_step=on_step, progress=False)
    finally:
        stop(others)
    alone, busy = (seconds[1] + seconds[2]) / 2, seconds[3]
    print(f"| {os.environ.get('GOMP_SPINCOUNT', 'ours')} | {alone:.1f} | {busy:.1f} | {busy / alone:.1f} |", flush=True)


def stop(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spins", nargs="+", default=["300000", "ours"], help="300000 is OpenMP's default")
    parser.add_argument("--programs", type=int, default=4)
    args = parser.parse_args()
    print("| Spins | Seconds a step, alone | Beside the programs | Ratio |", flush=True)
    for spins in args.spins:  # each in a process of its own, since torch reads it once
        command = [sys.executable, "-c", f"from benchmarks.busy import measure; measure({args.programs})"]
        subprocess.run(command, env=os.environ | ({} if spins == "ours" else {"GOMP_SPINCOUNT": spins}), check=True)


if __name__ == "__main__":
    main()
