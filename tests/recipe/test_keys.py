"""A key that is added to the schema, and nowhere else, is handled everywhere."""

import os
from pathlib import Path

import pytest
import tiny

import grpo_lite
from grpo_lite.recipe import Recipe, load_recipe
from grpo_lite.recipe.keys import key
from grpo_lite.recipe.schema import Train
from grpo_lite.recipe.sharing import shareable
from grpo_lite.run.folder import RunFolder


@pytest.fixture
def new_keys(finished_run):
    """A run is stored, and then the schema gains two keys."""
    finished_run()

    class Later(Train):
        notes: str | None = key(None, "A file of notes.", path="path", resume="free")
        shuffle: bool = key(True, "Shuffle the options.", older=False)

    def use(section):
        field.annotation, field.default = section, section()
        Recipe.model_rebuild(force=True)

    field = Recipe.model_fields["train"]
    use(Later)
    yield
    use(Train)


def test_a_stored_run_gets_the_older_value_and_a_new_recipe_the_default(new_keys, caplog):
    run = RunFolder(Path("run"))
    assert not run.recipe().train.shuffle and not run.recorded_recipe().train.shuffle and "damaged" not in caplog.text
    assert load_recipe("recipe.yaml").train.shuffle


def test_a_path_is_resolved_hidden_when_shared_and_missed_when_gone(new_keys):
    recipe = load_recipe("run", ["train.notes=private/notes.txt"])
    assert recipe.train.notes == os.path.abspath("private/notes.txt")
    assert shareable(recipe)["train"]["notes"] == "notes.txt"
    with pytest.raises(grpo_lite.InputError, match=r"missing: .*notes.txt \(train.notes\)"):
        grpo_lite.train(recipe, "run", resume=True, progress=False)


def test_a_resume_may_change_only_what_is_declared_free(new_keys):
    tiny.write("notes.txt", "")
    with pytest.raises(grpo_lite.InputError, match="train.shuffle was False, now True"):
        grpo_lite.train("run", resume=True, overrides=["train.shuffle=true"], progress=False)
    grpo_lite.train("run", resume=True, overrides=["train.notes=notes.txt", "train.steps=5"], progress=False)
    assert len(tiny.lines("run/metrics.jsonl")) == 5 and "shuffle: false" in tiny.read("run/recipe.yaml")
