"""Using a trained run, or a recipe's starting model: opening and evaluating it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.data.dataset import Example
from grpo_lite.engine import load
from grpo_lite.inference.evaluator import Evaluator
from grpo_lite.inference.held_out import held_out_rows
from grpo_lite.model.adapter import Adapter
from grpo_lite.model.adapter_files import read_lora_spec, read_tensors
from grpo_lite.recipe import Recipe
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.run import provenance
from grpo_lite.run import results as gain
from grpo_lite.run.adapters import copy_of_adapter
from grpo_lite.run.folder import RunFolder
from grpo_lite.run.moved_paths import require_paths
from grpo_lite.run.watcher import Watcher
from grpo_lite.task.load import Checked, open_rubric, preflight
from grpo_lite.task.scoring import Scorer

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
        if problem := provenance.difference(self.recipe, self.run, key):
            field = key.removeprefix("model.")
            if getattr(self.recipe.model, field) == getattr(self.run.recorded_recipe().model, field):
                raise InputError(f"{problem}. {provenance.remedy(key)}")
            log.warning("%s. What follows is not about the model as it was trained.", problem)


@contextlib.contextmanager
def open_run(run: RunFolder, overrides: Sequence[str], checkpoint: str | None) -> Iterator[SavedPolicy]:
    recipe = run.recipe(overrides)
    with copy_of_adapter(run, checkpoint) as (adapter, step):
        yield SavedPolicy(recipe, run, adapter, step)


def evaluate_saved_policy(saved: SavedPolicy, watcher: Watcher) -> dict[str, Any]:
    """The policy's scores; for a run also the keys of `eval.json`, with both sides measured afresh."""
    recipe, run = saved.recipe, saved.run
    if not recipe.eval.limit:
        raise InputError("eval.limit is 0, so no rows are held out. Add --set eval.limit=200 --set data.eval=FILE.")
    if run and saved.adapter:
        require_paths(recipe, run.path)
        read_lora_spec(saved.adapter)
    for key in provenance.PATTERNS:
        saved.require_original(key)
    with open_rubric(recipe) as rubric:
        checked = preflight(recipe, rubric, run=run)
        if not rubric.criteria:
            raise InputError("The recipe has no rewards, so there is nothing to measure. Add --set rewards=[NAME].")
        rows = held_out_rows(run, saved.step, recipe, checked) if run else checked.dataset.eval
        if not rows:
            raise InputError("Every evaluation row also occurs in training. Give others with --set data.eval=FILE.")
        results = _evaluate(saved, checked, rubric, rows, watcher)
    last = results[-1]
    scores = {"rows": len(rows), "judged_by": last["judged_by"]} | gain.means(last)
    if run:
        return scores | gain.compare(results)
    return scores | {
        "measures": gain.meaningful(last),
        "rewards": gain.reward_means(last),
        "unscored": gain.unscored(last),
    }


def _evaluate(
    saved: SavedPolicy, checked: Checked, rubric: Rubric, rows: Sequence[Example], watcher: Watcher
) -> list[gain.Evaluation]:
    """Before, and for a run after. The trained adapter brings its own rank and scale, whatever the recipe says."""
    engine = load.load_for_inference(saved.trained, checked.config, checked.prompter)
    watcher.follow(engine.progress)
    scorer = Scorer(checked.prompter, rubric, engine.world, checked.player, engine.progress)
    evaluator = Evaluator(engine, scorer, rows, saved.recipe)
    if not saved.adapter:
        return [evaluator.evaluate(0)]
    start = saved.recipe.model.adapter
    if saved.recipe.sft and saved.run and saved.step:  # GRPO's gain is counted from the end of the cold start
        start = str(saved.run.cold_start.path / "adapter")
    set_start(engine.policy.adapter, start)
    return [evaluator.evaluate_start(), evaluator.evaluate(saved.step)]


def set_start(adapter: Adapter, folder: str | None) -> None:
    """What `as_at_the_start` gives, for a trained adapter that has just been loaded. None is the bare base."""
    if folder and adapter.reference is not None:
        adapter.fill(adapter.reference, read_tensors(Path(folder)))
    else:
        adapter.reference = None
