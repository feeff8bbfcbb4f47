"""The rows on which a stored run may be evaluated: those that it is known never to have trained on."""

import logging

from grpo_lite.base.errors import InputError
from grpo_lite.data.dataset import Example, fingerprint, unseen_examples
from grpo_lite.recipe import Recipe
from grpo_lite.run import trained_rows
from grpo_lite.run.folder import RunFolder
from grpo_lite.task.load import Checked, open_rubric, preflight

log = logging.getLogger(__name__)


def held_out_rows(run: RunFolder, step: int, recipe: Recipe, checked: Checked) -> list[Example]:
    """The run's own, while data and limit are as they were. A higher limit adds rows that training never drew."""
    seen = trained_rows.read(run.path, step)
    if seen is None:
        seen = _training_split(run, recipe, checked)
    seen |= trained_rows.inherited(recipe.model.adapter)
    same_limit = recipe.eval.limit == run.recorded_recipe().eval.limit
    wanted = len(checked.dataset.eval) if same_limit else recipe.eval.limit
    rows = unseen_examples(checked.splits, checked.dataset, checked.prompter, seen, wanted)
    if not rows:
        raise InputError(
            "The run may have trained on every row of this data. Give it new rows with --set data.eval=FILE."
        )
    if len(rows) < wanted:
        log.warning("Only %d rows are known to be new to this run. For more, add --set data.eval=FILE.", len(rows))
    return rows


def _training_split(run: RunFolder, recipe: Recipe, checked: Checked) -> frozenset[str]:
    """With no record, all rows that the run could have drawn. Its fingerprint shows whether these are they."""
    expected, original = run.info()["data"]["training"], run.recorded_recipe()
    # Its own data settings, with the files where they are now or where they were.
    moved = original.data.model_copy(
        update={"train": recipe.data.train, "eval": original.data.eval and recipe.data.eval}
    )
    for data in (None, moved, original.data):
        train = checked.dataset.train
        if data:
            as_trained = recipe.model_copy(update={"data": data, "eval": original.eval})
            try:
                with open_rubric(as_trained) as rubric:
                    train = preflight(as_trained, rubric, load_reward_models=False, run=run).dataset.train
            except InputError:
                continue
        if fingerprint(train) == expected:
            return frozenset(example.id for example in train)
    raise InputError(
        f"{run.path} has no record of the rows that it trained on, and its training data has changed since, so no row "
        "is known to be held out. Restore that data, or point to it with --set data.train=FILE."
    )
