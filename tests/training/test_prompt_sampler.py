"""The record of trained rows follows what the prompt sampler hands out, in whatever order."""

import json
import shutil

import pytest
import tiny

import grpo_lite
from grpo_lite.data.order import UniformOrder
from grpo_lite.data.rows import Row
from grpo_lite.engine.engine import Engine


def recorded(run):
    return set(json.loads(tiny.read(f"{run}/trained_rows.json"))["ids"])


def trained_on(run):
    return {Row("", line["prompt"], None, {}).question for line in tiny.lines(f"{run}/completions.jsonl")}


def test_rows_drawn_in_another_order_are_recorded_across_a_resume(project, monkeypatch):
    take = UniformOrder.take
    with monkeypatch.context() as patch:
        patch.setattr(UniformOrder, "take", lambda self, position, count: take(self, position + 15, count))
        grpo_lite.train("recipe.yaml", "run", overrides=["train.steps=2", "rollout.selection=uniform"], progress=False)
    grpo_lite.train("recipe.yaml", "run", resume=True, progress=False)
    assert recorded("run") == trained_on("run") and len(recorded("run")) == 12


def test_a_step_that_fails_leaves_no_row_on_record(project, monkeypatch):
    forward_backward = Engine.forward_backward

    def fail_in_step_2(engine, *args):
        return 1 / 0 if engine.optimizer.steps else forward_backward(engine, *args)

    monkeypatch.setattr(Engine, "forward_backward", fail_in_step_2)
    with pytest.raises(grpo_lite.RunError, match="Step 1 is saved"):
        grpo_lite.train("recipe.yaml", "run", overrides=["eval.limit=0"], progress=False)
    assert recorded("run") == trained_on("run") and len(recorded("run")) == 3


def test_a_checkpoint_with_only_a_position_still_knows_its_rows(project):
    shutil.copytree(tiny.FIXTURES / "format-1", "old")
    grpo_lite.train("old/run", resume=True, overrides=["train.steps=3", "runtime.device=cpu"], progress=False)
    assert recorded("old/run") == trained_on("old/run")
