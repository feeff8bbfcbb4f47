"""Everything that can be checked before weights load: data, model files, prompts and a trial of each reward."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.data.dataset import Dataset, Splits, build_dataset, read_splits
from grpo_lite.data.pitfalls import pitfalls
from grpo_lite.data.prompts import Prompter
from grpo_lite.recipe.schema import Recipe
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rewards.trial import Trial, check_full_marks, try_rewards
from grpo_lite.run import trained_rows
from grpo_lite.run.folder import RunFolder
from grpo_lite.training.dates import with_the_runs_date

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    config: Any
    prompter: Prompter
    splits: Splits
    dataset: Dataset
    trials: list[Trial]


def open_rubric(recipe: Recipe) -> Rubric:
    batch_size = recipe.train.prompts_per_step * recipe.rollout.group_size
    return Rubric(recipe.rewards, recipe.rollout.max_new_tokens, recipe.train.steps, batch_size, recipe.eval.metric)


def read_model_files(recipe: Recipe, run: RunFolder | None = None) -> tuple[Any, Prompter]:
    # These import torch, which errors in the data need not wait for.
    from grpo_lite.model.source import load_config
    from grpo_lite.training.tokenizing import load_prompter

    config = load_config(recipe.model.name, recipe.model.revision)
    return config, load_prompter(recipe, config, run)


def require_room(config: Any, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and prompt_tokens + new_tokens > limit > 0:
        raise InputError(
            f"The model has {limit:,} positions, but a prompt of {prompt_tokens:,} tokens and {new_tokens:,} new ones "
            "need more. Lower rollout.max_new_tokens, or shorten the prompt."
        )


def preflight(recipe: Recipe, rubric: Rubric, load_reward_models: bool = True, run: RunFolder | None = None) -> Checked:
    """Given a `run`, prompts are rendered as they were when it began."""
    info = run.info() if run else None
    first_reading = info is not None and "reading" not in info
    splits = read_splits(recipe.data, rubric.first_needs if first_reading else rubric.needs, recipe.eval.limit)
    config, prompter = read_model_files(recipe, run)
    dataset = build_dataset(splits, prompter, recipe.eval.limit)
    if info and "date" not in info and (dated := with_the_runs_date(prompter, dataset, info["data"])):
        prompter, dataset = dated, build_dataset(splits, dated, recipe.eval.limit)
    if inherited := trained_rows.inherited(recipe.model.adapter):
        held_out, dataset = len(dataset.eval), dataclasses.replace(dataset, seen=dataset.seen | inherited)
        if lost := held_out - len(dataset.eval):
            log.warning(
                "model.adapter was trained on %d of the %d held-out rows, so they are not evaluated.", lost, held_out
            )
    longest = max(len(example.tokens) for example in (*dataset.train, *dataset.eval))
    require_room(config, longest, recipe.rollout.max_new_tokens)
    rubric.steps = recipe.with_length(len(dataset.train)).train.steps
    judge = next((x for x in rubric.judges if x.builtin and "answer" in x.builtin.columns), None)
    as_text = judge is not None and judge.reward.name == "exact_match"
    for warning in () if run else pitfalls(splits.train[1], prompter, judge.gold_of if judge else None, as_text):
        log.warning("%s", warning)
    trials = try_rewards(rubric, [example.row for example in dataset.train], prompter, load_reward_models)
    check_full_marks(rubric, trials, recipe.eval.full_marks)
    return Checked(config, prompter, splits, dataset, trials)
