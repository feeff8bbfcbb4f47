"""Everything that can be checked before weights load: data, model files, prompts and a trial of each reward."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo_lite.base.errors import InputError
from grpo_lite.base.worker import Snapshot
from grpo_lite.data.dataset import Dataset, Example, Splits, build_dataset, read_splits, tell_apart_by_columns
from grpo_lite.data.pitfalls import pitfalls
from grpo_lite.data.prompts import Prompter
from grpo_lite.environments.tool_workers import Description, Lanes
from grpo_lite.recipe.schema import Recipe
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rewards.trial import Trial, check_full_marks, try_rewards
from grpo_lite.run import trained_rows
from grpo_lite.run.folder import RunFolder
from grpo_lite.task.dates import with_the_runs_date

if TYPE_CHECKING:
    from grpo_lite.environments.episode_runner import Player
    from grpo_lite.task.sft_data import Demonstration

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    config: Any
    prompter: Prompter
    splits: Splits
    dataset: Dataset
    trials: list[Trial]
    player: "Player | None" = None
    demonstrations: Sequence["Demonstration"] = ()


def open_rubric(recipe: Recipe) -> Rubric:
    batch_size = recipe.train.prompts_per_step * recipe.rollout.group_size
    return Rubric(recipe.rewards, recipe.rollout.max_new_tokens, recipe.train.steps, batch_size, recipe.eval.metric)


def read_model_files(
    recipe: Recipe, run: RunFolder | None = None, tools: list[dict[str, Any]] | None = None
) -> tuple[Any, Prompter]:
    # These import torch, which errors in the data need not wait for.
    from grpo_lite.model.source import load_config
    from grpo_lite.task.tokenizer import load_prompter

    config = load_config(recipe.model.name, recipe.model.revision)
    return config, load_prompter(recipe, config, run, tools)


def open_player(recipe: Recipe, rubric: Rubric, run: RunFolder | None) -> tuple[Any, Prompter, "Player | None"]:
    """The model's config and prompter; and for episodes a player, whose processes end with `rubric`."""
    description = Description([], steps=False, gives_reward=False)
    if recipe.rollout.episodic:
        lanes = rubric.resources.enter_context(Lanes(recipe.rollout))
        description = lanes.describe()
        if not description.schemas and not description.gives_reward:
            raise InputError(
                "rollout.environment has no public method to be a tool. Give it one, or derive it from "
                "grpo_lite.TextEnvironment and give it a step method."
            )
    if description.gives_reward:
        rubric.count_environment()
    elif any(x.reward.name == "environment" for x in rubric.all_criteria) or (
        recipe.rollout.environment and not rubric.criteria
    ):
        raise InputError(
            "No environment gives a reward here. Give its class a get_reward method, or list other rewards."
        )
    config, prompter = read_model_files(recipe, run, description.schemas)
    if not recipe.rollout.episodic:
        return config, prompter, None

    from grpo_lite.environments.chat_format import Dialect
    from grpo_lite.environments.episode_runner import Player

    if run and run.info().get("tools", []) != description.schemas:
        log.warning("The tools' names, hints or docstrings have changed since the run began, and so has every prompt.")
    snapshots = any(criterion.worker for criterion in rubric.all_criteria)
    return config, prompter, Player(recipe.rollout, lanes, description, Dialect(prompter), snapshots)


def _fresh_environments(player: "Player", examples: Sequence[Example]) -> list[Snapshot | None]:
    with player.begin(examples, [(0,)] * len(examples), 1) as play:
        play.close(scored=True)
    if failure := next((episode.failure for (episode,) in play.episodes if episode.failure), None):
        raise InputError(f"The environment failed in a trial, straight after its reset: {failure}")
    return [episode.snapshot for (episode,) in play.episodes]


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
    if recipe.rollout.environment:
        tell_apart_by_columns(splits.train[1], splits.rows)
    config, prompter, player = open_player(recipe, rubric, run)
    limit = recipe.eval.limit if rubric.criteria else 0  # without rewards, there is nothing to measure
    dataset = build_dataset(splits, prompter, limit)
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
    judge = next((x for x in rubric.judges if "answer" in x.columns), None)
    as_text = judge is not None and judge.reward.name == "exact_match"
    for warning in () if run else pitfalls(splits.train[1], prompter, judge.gold_of if judge else None, as_text):
        log.warning("%s", warning)
    tried = dataset.train[:: max(1, len(dataset.train) // 4)][:4]
    environments = _fresh_environments(player, tried) if player else None
    trials = try_rewards(rubric, [example.row for example in tried], prompter, load_reward_models, environments)
    check_full_marks(rubric, trials, recipe.eval.full_marks)
    if not recipe.sft:
        return Checked(config, prompter, splits, dataset, trials, player)

    from grpo_lite.task.sft_data import read_demonstrations

    return Checked(
        config,
        prompter,
        splits,
        dataset,
        trials,
        player,
        read_demonstrations(recipe, prompter, dataset.chosen, splits.rows),
    )
