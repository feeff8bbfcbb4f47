"""Using a trained run, or a recipe's starting model: answering and evaluating."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.data.dataset import Example
from grpo_lite.data.messages import transcript
from grpo_lite.data.prompts import opened_thinking
from grpo_lite.data.rows import Row
from grpo_lite.model.adapter_files import read_lora_spec, read_tensors
from grpo_lite.recipe import Recipe, load_recipe
from grpo_lite.recipe.schema import Reward
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rollout.trajectory import Request
from grpo_lite.run import gain, model_files
from grpo_lite.run.folder import RunFolder
from grpo_lite.run.moved import require_paths
from grpo_lite.run.saved import copy_of_adapter
from grpo_lite.training import loading
from grpo_lite.training.evaluation import Evaluator
from grpo_lite.training.held_out import held_out_rows
from grpo_lite.training.preflight import Checked, open_player, open_rubric, preflight, require_room
from grpo_lite.training.rolling import roll_out
from grpo_lite.training.scoring import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedPolicy:
    recipe: Recipe
    run: RunFolder | None = None  # None: the model that training would start from
    adapter: Path | None = None
    step: int = 0

    @property
    def trained(self) -> Recipe:
        """A recipe that loads these weights."""
        return self.recipe.with_model(adapter=str(self.adapter)) if self.adapter else self.recipe

    def require_original(self, key: str) -> None:
        """Refuses a base or starting adapter that was replaced in place. Another that the user names is warned of."""
        if not self.run:
            return
        require_paths(self.recipe, self.run.path, [key])
        if problem := model_files.difference(self.recipe, self.run, key):
            field = key.removeprefix("model.")
            if getattr(self.recipe.model, field) == getattr(self.run.recorded_recipe().model, field):
                raise InputError(f"{problem}. {model_files.remedy(key)}")
            log.warning("%s. What follows is not about the model as it was trained.", problem)


@contextlib.contextmanager
def open_run(run: RunFolder, overrides: Sequence[str], checkpoint: str | None) -> Iterator[SavedPolicy]:
    recipe = run.recipe(overrides)
    with copy_of_adapter(run, checkpoint) as (adapter, step):
        yield SavedPolicy(recipe, run, adapter, step)


def open_saved_policy(
    name: str, overrides: Sequence[str] = (), checkpoint: str | None = None
) -> contextlib.AbstractContextManager[SavedPolicy]:
    folder = RunFolder(Path(name))
    if folder.is_run:
        return open_run(folder, overrides, checkpoint)
    if checkpoint:
        raise InputError(f"--checkpoint needs a run folder, and {name} is not one.")
    return contextlib.nullcontext(SavedPolicy(load_recipe(name, overrides)))


def generate(saved: SavedPolicy, prompt: str, temperature: float, seed: int) -> str:
    """The reply; with tools or an environment, the whole episode."""
    recipe, prompt = saved.trained, prompt.encode(errors="replace").decode()
    saved.require_original("model.name")
    if saved.run:
        require_paths(recipe, saved.run.path, ["rollout."])
    with Rubric([Reward(name="answer_format")], 1) as rubric:  # nothing is scored, so the user's rewards stay unloaded
        config, prompter, player = open_player(saved.recipe, rubric, saved.run)
        rendered = prompter.render(prompt)
        if not prompt.strip() or not (tokens := prompter.encode([rendered])[0]):
            raise InputError("The prompt is empty. Give the question to answer.")
        require_room(config, len(tokens), recipe.rollout.max_new_tokens)
        params = dataclasses.replace(loading.sampling_params(recipe, prompter), group_size=1, temperature=temperature)
        engine = loading.load_for_inference(recipe, config, prompter)
        if player:
            row = Row("the prompt", prompt, None, {recipe.data.prompt or "question": prompt})
            (group,) = roll_out(
                engine, player, [Example(row, tokens, opened_thinking(rendered))], params, (seed,)
            ).groups
        else:
            (group,) = engine.sample([Request(tokens, (seed,))], params).groups
    if group.completions[0].truncated:
        log.warning(
            "The reply was cut off at %d tokens; rollout.max_new_tokens sets that.", recipe.rollout.max_new_tokens
        )
    return transcript(group.episodes[0].messages) if player else prompter.decode(group.completions[0].tokens)


def evaluate_saved_policy(saved: SavedPolicy) -> dict[str, Any]:
    """The policy's scores; for a run also the keys of `eval.json`, with both sides measured afresh."""
    recipe, run = saved.recipe, saved.run
    if not recipe.eval.limit:
        raise InputError("eval.limit is 0, so no rows are held out. Add --set eval.limit=200 --set data.eval=FILE.")
    if run and saved.adapter:
        require_paths(recipe, run.path)
        read_lora_spec(saved.adapter)
    for key in model_files.PATTERNS:
        saved.require_original(key)
    with open_rubric(recipe) as rubric:
        checked = preflight(recipe, rubric, run=run)
        if not rubric.criteria:
            raise InputError("The recipe has no rewards, so there is nothing to measure. Add --set rewards=[NAME].")
        rows = held_out_rows(run, saved.step, recipe, checked) if run else checked.dataset.eval
        if not rows:
            raise InputError("Every evaluation row also occurs in training. Give others with --set data.eval=FILE.")
        results = _evaluate(saved, checked, rubric, rows)
    last = results[-1]
    scores = {"rows": len(rows), "judged_by": last["judged_by"]} | gain.means(last)
    if run:
        return scores | gain.compare(results)
    return scores | {
        "measures": gain.meaningful(last),
        "rewards": gain.reward_means(last),
        "unscored": gain.unscored(last),
    }


def _evaluate(saved: SavedPolicy, checked: Checked, rubric: Rubric, rows: Sequence[Example]) -> list[gain.Evaluation]:
    """Before, and for a run after. The trained adapter brings its own rank and scale, whatever the recipe says."""
    engine = loading.load_for_inference(saved.trained, checked.config, checked.prompter)
    evaluator = Evaluator(engine, Scorer(checked.prompter, rubric, engine.world, checked.player), rows, saved.recipe)
    if not saved.adapter:
        return [evaluator.evaluate(0)]
    adapter, start = engine.policy.adapter, saved.recipe.model.adapter
    if saved.recipe.sft and saved.run and saved.step:  # GRPO's gain is counted from the end of the cold start
        start = str(saved.run.cold_start.path / "adapter")
    if start and adapter.reference is not None:
        adapter.fill(adapter.reference, read_tensors(Path(start)))
    else:
        adapter.reference = None
    return [evaluator.evaluate_start(), evaluator.evaluate(saved.step)]
