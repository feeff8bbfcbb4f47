"""One training run up to a budget of sampled tokens, with held-out scores along the way."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.learning.problems import rows_of
from grpo_lite.api.calls import as_recipe
from grpo_lite.recipe import Recipe
from grpo_lite.run import results
from grpo_lite.run.results import Evaluation
from grpo_lite.training import trainer
from grpo_lite.training.session import Session
from grpo_lite.training.setup import open_session
from grpo_lite.training.watcher import Watcher

Settings = tuple[str, ...]  # as for --set

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
MODELS["135M-long"] = MODELS["135M"]  # the same model, with a larger budget
BUDGETS = {"tiny": 24_000, "135M": 10_000, "135M-long": 50_000, "360M": 8_000}  # sampled tokens
CAP = 16  # tokens in a training reply; a held-out one has twice that


@dataclass(frozen=True)
class Trial:
    model: str
    task: str
    settings: Settings
    seed: int


def recipe_of(trial: Trial, out: Path) -> Recipe:
    train, held_out = rows_of(trial.task, trial.model)
    is_tiny = trial.model == "tiny"
    recipe = Recipe(
        model={"name": str(out.resolve() / "tiny") if is_tiny else MODELS[trial.model], "quantization": "none"},
        data={"train": train, "eval": held_out, "system": None if is_tiny else "Answer briefly."},
        rewards=["numeric_answer"],
        rollout={"max_new_tokens": CAP},
        train={"steps": 100_000, "seed": trial.seed, "save_every": 0},
        eval={"limit": len(held_out), "max_new_tokens": 2 * CAP, "also": {"general": None}},
    )
    return as_recipe(recipe, trial.settings)


def cost(history: Sequence[dict[str, Any]]) -> dict[str, int]:
    names = {
        "sampled_tokens": "completion_tokens",
        "trained_tokens": "trained_tokens",
        "decode_steps": "rollout/decode_steps",
    }
    return {"step": len(history)} | {key: sum(line.get(name, 0) for line in history) for key, name in names.items()}


def scores(evaluation: Evaluation) -> dict[str, float]:
    rows = evaluation["rows"]
    return {"accuracy": round(fmean(rows["accuracy"]), 4), "cut_off": round(fmean(rows["truncated"]), 4)}


def score_within(session: Session, history: Sequence[dict[str, Any]], tokens: int) -> dict[str, Any]:
    """Trains until more than `tokens` have been sampled, and scores the last step that stayed within them."""
    weights = session.engine.policy.adapter.weights
    while cost(history)["sampled_tokens"] <= tokens:
        within = weights.clone()
        trainer.take_step(session)
    beyond = weights.clone()
    weights.copy_(within)
    evaluation = session.evaluator.evaluate(session.step - 1)
    weights.copy_(beyond)
    return cost(history[:-1]) | scores(evaluation)


def run(trial: Trial, out: Path, dtype: str) -> dict[str, Any]:
    """Returns the run's curve, and its verdict as `grpo-lite train` would give it. Its folder stays under `out`."""
    folder = out / "-".join([trial.model, trial.task, *trial.settings, str(trial.seed)])
    recipe, budget = as_recipe(recipe_of(trial, out), [f"runtime.dtype={dtype}"]), BUDGETS[trial.model]
    shutil.rmtree(folder, ignore_errors=True)  # what a stopped benchmark left
    with open_session(recipe, folder, False, Watcher()) as session:
        assert session.recorder
        history = session.recorder.history
        curve = [cost(history) | scores(session.evaluate(0)), score_within(session, history, budget // 2)]
        while cost(history)["sampled_tokens"] < budget:
            trainer.take_step(session)
        curve.append(cost(history) | scores(session.evaluate(session.step)))
        verdict = results.comparison(session.recorder.evaluations)
    assert verdict
    useful = fmean([line["useful_groups"] for line in history], weights=[line["groups_sampled"] for line in history])
    return {
        "curve": curve,
        "gain": [round(verdict["gain"][end], 3) for end in ("low", "high")],
        "useful_groups": round(useful, 3),
        "dtype": dtype,
    }
