"""`python -m benchmarks.gpu`: its rehearsal, and that each thing it looks for makes it fail."""

import json
import sys

import pytest
import tiny
import torch

from benchmarks.gpu import __main__ as acceptance
from benchmarks.gpu import budgets, parts, setting
from benchmarks.gpu.results import Results
from benchmarks.memory import recipe_plan
from grpo_lite import RunError
from grpo_lite.base.choices import GB
from grpo_lite.base.hardware import release_gpus
from grpo_lite.engine import engine
from grpo_lite.model import fused_decoder
from grpo_lite.recipe import builtin_recipes

pytestmark = pytest.mark.skipif(tiny.ON_GPU, reason="with a GPU, run the acceptance itself")


def read(path):
    return json.loads(path.read_bytes())["parts"]


@pytest.mark.slow
@pytest.mark.parametrize("part", [name for name in parts.PARTS if not name.endswith("-tests")])
def test_the_rehearsal_passes(part, tmp_path):
    assert acceptance.main(["--rehearse", "--parts", part, "--out", str(tmp_path / "gpu.json")]) == 0
    assert read(tmp_path / "gpu.json")[part]["status"] == "passed"


def test_every_gpu_recipe_is_a_part():
    assert {name for name in builtin_recipes() if name.startswith("card-")} < set(parts.PARTS)


@pytest.mark.parametrize(("options", "said"), [([], "no GPU"), (["--rehearse"], "not a results file")])
def test_it_refuses_to_start_without_a_gpu_or_over_another_file(options, said, tmp_path, capsys):
    tiny.write(out := tmp_path / "mine.json", "[1]")
    with pytest.raises(SystemExit) as stop:
        acceptance.main([*options, "--out", str(out)])
    assert stop.value.code == 2 and said in capsys.readouterr().err and tiny.read(out) == "[1]"


@pytest.mark.parametrize(("code", "said"), [("exit(3)", "status 3"), ("import time; time.sleep(99)", "stopped after")])
def test_a_part_that_dies_or_hangs_fails_and_the_other_results_stay(code, said, tmp_path, monkeypatch):
    start, out = acceptance.start_guarded, tmp_path / "gpu.json"
    monkeypatch.setattr(
        acceptance, "start_guarded", lambda _, **options: start([sys.executable, "-c", code], **options)
    )
    monkeypatch.setattr(acceptance, "PART_SECONDS", 1 if "sleep" in code else 60)
    Results(out, "speed").begin(figure=7)
    assert acceptance.main(["--rehearse", "--parts", "train", "--out", str(out)]) == 1
    assert said in read(out)["train"]["problems"][0] and read(out)["speed"]["figure"] == 7


@pytest.fixture
def run_card_part(tmp_path, monkeypatch):
    """In this process, and with the PyTorch kernels, which are quick."""
    monkeypatch.setitem(setting.TINY_STEP, "runtime", {"kernels": "torch"})
    results = Results(tmp_path / "gpu.json", "card-6gb")
    results.begin()

    def run():
        parts.main("card-6gb", str(results.path), str(tmp_path), "1")
        return results.read()

    yield run
    release_gpus()


def test_a_sound_part_has_its_figures_and_no_problem(run_card_part):
    found = run_card_part()
    assert [row["phase"] for row in found["phases"]] == ["load", "eval", "rollout", "update"]
    assert found["problems"] == [] and 0 < found["gradient_error"] < 0.05 and 0 < found["logprob_gap"] < 0.02


def test_a_fallback_fails_it(run_card_part, monkeypatch):
    monkeypatch.setattr(fused_decoder, "silu", torch.tanh)
    with pytest.raises(RunError, match="fallen back. Using transformers' modules"):
        run_card_part()


def test_a_shrunken_plan_fails_it(run_card_part, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine, "accumulate", out_of_memory)
    with pytest.raises(RunError, match="fallen back. Out of memory"):
        run_card_part()


def test_a_wrong_gradient_that_the_start_up_checks_cannot_see_fails_it(run_card_part, monkeypatch):
    accumulate = engine.accumulate
    monkeypatch.setattr(engine, "accumulate", lambda policy, samples, *rest: accumulate(policy, samples[1:], *rest))
    assert "from stock PEFT's" in run_card_part()["problems"][0]


@pytest.mark.parametrize("reading", ["measured_gb", "tensors_gb", "driver_gb"])
def test_each_reading_of_memory_has_its_limit(reading):
    plan = recipe_plan("card-6gb", 4.6)[1]
    row = {"phase": "rollout", "measured_gb": 4.6, "tensors_gb": plan.tensors("rollout") / GB, "driver_gb": 5}
    row["predicted_gb"] = row["tensors_gb"] + plan.allowance / GB
    assert budgets.memory_problems([row], plan, 5 * GB) == []
    assert len(budgets.memory_problems([row | {reading: row[reading] + 0.2}], plan, 5 * GB)) == 1
