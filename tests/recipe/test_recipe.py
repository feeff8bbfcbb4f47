import os

import pytest

from grpo_lite import InputError, load_recipe
from grpo_lite.recipe import builtin_recipes, dump_recipe

MINIMAL = "model: {name: org/model}\ndata:\n  train: rows.csv\n  system: Réponds – vite\nrewards: [numeric_answer]\n"


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "task").mkdir()
    (path := tmp_path / "task" / "r.yaml").write_text(MINIMAL, encoding="utf-8")
    return path


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    assert load_recipe(recipe).model.name == "org/model"
    loaded = load_recipe(recipe, ["data.eval=held.csv", "model.name=local", "rewards=[a.py:f]", "rewards.0.weight=2"])
    assert loaded.data.train.path == str(tmp_path / "task" / "rows.csv")
    assert (loaded.data.eval.path, loaded.model.name) == (str(tmp_path / "held.csv"), str(tmp_path / "local"))
    assert (loaded.rewards[0].name, loaded.rewards[0].weight) == (f"{tmp_path}{os.sep}a.py:f", 2)


@pytest.mark.parametrize("text", ["007", "no", "1e3", "Answer: [x] # really", "{prompt}", "é\n\u2028 x\n"])
def test_text_stays_text_through_overrides_and_the_resolved_file(recipe, text):
    loaded = load_recipe(recipe, [f"data.system={text}", "train.learning_rate=3e-5"])
    assert (loaded.data.system, loaded.train.learning_rate) == (text, 3e-5)
    recipe.write_text(dump_recipe(loaded), encoding="utf-8")
    assert load_recipe(recipe) == loaded


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_recipes_as_people_save_them(recipe, encoding):
    clean = load_recipe(recipe)
    recipe.write_bytes(("\r\n" + MINIMAL.replace("\n", "  \r\n\r\n")).encode(encoding))
    assert load_recipe(recipe) == clean


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.group_sise=4", "Did you mean 'rollout.group_size'"),
        ("trian.steps=4", "Did you mean 'train'"),
        ("train.beta=4", "Did you mean 'loss.beta'"),
        ("rollout.group_size=1", "at least 2, because GRPO learns by comparing"),
        ("rollout.temperature=0", "rollout.temperature: should be greater than 0"),
        ("train.steps=true", "train.steps: should be a number"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.learning_rate=nan", "finite"),
        ("loss.type=ppo", "'dr_grpo'"),
        ("runtime.memory=5", "with its unit"),
        ("runtime.device=tpu", "cuda:N"),
        ("data.template=Q:", "must contain {prompt}"),
        ("data.train={hub: a, task: arithmetic}", "exactly one"),
        ("rewards.3.weight=1", "from 0 to 0"),
        ("rewards=[]", "at least one"),
        ("lora=4", "mapping"),
        ("steps", "key=value"),
    ],
)
def test_bad_values_name_the_key_and_the_fix(recipe, override, message):
    with pytest.raises(InputError) as error:
        load_recipe(recipe, [override])
    assert message in str(error.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model: {name: b}\n", "line 6: 'model' is given twice"),
        (MINIMAL + "train:\n\tsteps: 1\n", "line 7.*not tabs"),
        (MINIMAL.replace("model: {name: org/model}", ""), "needs 'model'"),
        ("", "not a recipe"),
        (BOMB, "aliases expanded"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("#" * 2**21, "limit of 1 MB"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_files(recipe, text, message):
    recipe.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_recipe(recipe)


def test_a_recipe_in_an_unmarked_encoding_is_refused(recipe):
    recipe.write_bytes(MINIMAL.encode("cp1252"))
    with pytest.raises(InputError, match="line 4: .*Save it as UTF-8"):
        load_recipe(recipe)


def test_builtin_recipes():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")
    loaded = {name: load_recipe(name) for name in builtin_recipes()}
    assert loaded["gsm8k"].model.name == "Qwen/Qwen2.5-1.5B-Instruct" and loaded["gsm8k"].train.steps >= 300
    assert (loaded["deepseekmath"].rollout.group_size, loaded["deepseekmath"].loss.beta) == (64, 0.04)
