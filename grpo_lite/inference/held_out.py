"""The rows on which a stored run may be evaluated: those that it is known never to have trained on."""

import logging

from grpo_lite.base.errors import InputError
from grpo_lite.base.wording import override
from grpo_lite.data.dataset import Example, fingerprint, unseen_examples
from grpo_lite.run import trained_rows
from grpo_lite.run.folder import RunFolder
from grpo_lite.task.load import open_task
from grpo_lite.task.task import Task

log = logging.getLogger(__name__)


def held_out_rows(run: RunFolder, step: int, task: Task) -> list[Example]:
    """Returns the run's own held-out rows. With a higher limit it adds rows that training never drew."""
    recipe, seen = task.recipe, trained_rows.read(run.path, step)
    if seen is None:
        seen = _training_split(run, task)
    seen |= trained_rows.inherited(recipe.model.adapter)
    original = run.recorded_recipe()
    wanted = len(task.held_out) if recipe.eval.limit == original.eval.limit else recipe.eval.limit
    other_file = task.splits.eval if recipe.data.eval != original.data.eval else None
    if other_file:
        wanted = min(recipe.eval.limit, len(other_file[1]))
    rows = unseen_examples(task.splits, task.dataset, task.prompter, seen, wanted)
    if not rows:
        raise InputError(
            f"The run may have trained on every row of this data. Give it new rows with {override('data.eval=FILE')}."
        )
    if other_file and len(rows) < wanted:
        source, given = other_file
        log.warning("Only %d of the %d rows of %s are new to this run, and evaluated.", len(rows), len(given), source)
    elif len(rows) < wanted:
        log.warning(
            "Only %d rows are known to be new to this run. For more, add %s.", len(rows), override("data.eval=FILE")
        )
    return rows


def _training_split(run: RunFolder, task: Task) -> frozenset[str]:
    """Returns all questions that a run with no record could have drawn, once its fingerprint confirms them."""
    recipe, expected, original = task.recipe, run.info()["data"]["training"], run.recorded_recipe()
    # Its own data settings, with the files where they are now or where they were.
    moved = original.data.model_copy(
        update={"train": recipe.data.train, "eval": original.data.eval and recipe.data.eval}
    )
    for data in (None, moved, original.data):
        train = task.train
        if data:
            as_trained = recipe.model_copy(update={"data": data, "eval": original.eval})
            try:
                with open_task(as_trained, run, load_reward_models=False) as original_task:
                    train = original_task.train
            except InputError:
                continue
        if fingerprint(train) == expected:
            return frozenset(example.question for example in train)
    raise InputError(
        f"{run.path} has no record of the rows that it trained on, and its training data has changed since, so no row "
        f"is known to be held out. Restore that data, or point to it with {override('data.train=FILE')}."
    )
