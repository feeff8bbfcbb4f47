"""Our side of `benchmarks.speed`: a whole run, with each step timed from outside, its logging included."""

import json
import sys
import tempfile
from pathlib import Path

from grpo_lite import load_recipe
from grpo_lite.training.setup import open_session
from grpo_lite.training.trainer import take_step
from grpo_lite.training.watcher import Watcher


def main(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())
    settings = [f"runtime.memory={job['memory']}"]
    recipe, steps, seen = load_recipe(job["recipe"], settings), [], []
    with tempfile.TemporaryDirectory() as out, open_session(recipe, out, False, Watcher()) as session:
        policy = session.engine.policy
        # A replayed CUDA graph runs no hooks, so on a GPU this leaves out the decoded tokens.
        policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
        for _ in range(recipe.train.steps):
            seen.clear()
            start = policy.hardware.clock()
            take_step(session)
            seconds, line = policy.hardware.clock() - start, session.recorder.history[-1]
            steps.append(
                {
                    "step": seconds,
                    "rollout": line["time/rollout"],
                    "tokens": line["completion_tokens"],
                    "model_tokens": sum(seen),
                    "turns": line.get("episodes/turns", 1),
                    "peak": line["memory/peak_gb"] * 2**30,
                }
            )
    Path(result_file).write_text(json.dumps(steps), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
