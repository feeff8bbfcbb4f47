"""The planner against a count of live tensors."""

import dataclasses

import pytest
import tiny
import torch

from benchmarks.count import LiveBytes, count_step
from benchmarks.memory import row_plan, shape_config
from grpo_lite.base.choices import GB
from grpo_lite.base.hardware import Hardware
from grpo_lite.checks import whole_model
from grpo_lite.checks.compare import trial_adapter
from grpo_lite.checks.startup import verify
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import read_spec
from grpo_lite.planner.estimate import Workload
from grpo_lite.planner.plan import Plan
from grpo_lite.planner.search import make_plan

CPU, META = torch.device("cpu"), torch.device("meta")  # on `meta`, the branches written for a GPU run


@pytest.mark.parametrize("row", [("Qwen2.5-1.5B", 1024, 3.2), tiny.slow(("Qwen2.5-7B", 1024, 5, 8, True))], ids=str)
def test_the_plan_is_close_above_the_count_with_a_small_gpus_choices(row):
    """On three layers, since they are alike. `benchmarks.memory` runs them all."""
    whole, config = row_plan(*row), shape_config(row[0], num_hidden_layers=3)
    kept = len(whole.work.spec.layers) - whole.choices.update.checkpointed_layers
    update = dataclasses.replace(whole.choices.update, checkpointed_layers=max(0, 3 - kept))
    work = dataclasses.replace(whole.work, spec=read_spec(skeleton(config)), eval_rows=0)
    cache_bytes = whole.choices.rollout.cache_bytes * 3 // len(whole.work.spec.layers)
    rollout = dataclasses.replace(whole.choices.rollout, cache_bytes=cache_bytes)
    plan = Plan(work, dataclasses.replace(whole.choices, rollout=rollout, update=update), whole.budget)
    counted = count_step(config, plan, Hardware(META, torch.bfloat16), batches=1)
    assert {phase: counted[phase] for phase in plan.phases if counted[phase] > plan.tensors(phase)} == {}
    assert all(plan.tensors(phase) <= 1.15 * counted[phase] for phase in ("rollout", "update"))
    assert counted["after rollout"] == counted["after update"] == counted["resident"]


@pytest.mark.parametrize(
    ("family", "device", "dtype", "budget"),
    [
        *((family, META, torch.bfloat16, 0.85) for family in ("qwen3", "lfm2")),
        *(
            tiny.slow(family, META, torch.bfloat16, 0.85)
            for family in (*tiny.FAMILIES, "qwen3_5_text", "gemma3_text", "gemma4_text", "granitemoehybrid")
            if family != "qwen3"
        ),
        ("llama", CPU, torch.float32, 4),
        tiny.slow("gpt2", CPU, torch.float32, 4),
        *(tiny.slow(family, CPU, torch.bfloat16, 0.85) for family in ("qwen3", "gemma2")),
    ],
    ids=str,
)
def test_the_plan_is_never_under_the_count_for_other_families(family, device, dtype, budget):
    wide = (
        dict(n_embd=512, n_layer=3)
        if family == "gpt2"
        else dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=3)
    )
    if family in tiny.TODAYS:
        del wide["num_hidden_layers"]
    if family == "qwen3_5_text":
        wide |= dict(linear_num_value_heads=8, linear_key_head_dim=128, linear_value_head_dim=128)
    config = tiny.config(family, vocab_size=20_000, **wide)
    work = Workload(
        read_spec(skeleton(config)), LoraSpec(), dtype.itemsize, True, 2, 4, 128, 512, device == META, eval_rows=8
    )
    plan = make_plan(work, int(budget * GB))
    counted = count_step(config, plan, Hardware(device, dtype))
    assert {phase: counted[phase] for phase in plan.phases if counted[phase] > plan.tensors(phase)} == {}


def test_the_count_on_fake_tensors_equals_the_count_on_real_ones():
    config = tiny.config()
    plan = make_plan(Workload(read_spec(skeleton(config)), LoraSpec(), 4, True, 2, 4, 16, 64, gpu=False), 2 * GB)
    fake, real = (count_step(config, plan, Hardware(CPU, torch.float32), fake) for fake in (True, False))
    assert all(fake[phase] == pytest.approx(real[phase], rel=0.02) for phase in ("resident", "rollout", "update"))


@pytest.mark.parametrize(
    "sizes", [dict(vocab_size=120_000), tiny.slow(dict(hidden_size=1024, intermediate_size=8192))], ids=str
)
def test_the_start_up_checks_stay_within_the_plans_load_phase(sizes):
    model = skeleton(tiny.config(**sizes))
    plan = make_plan(Workload(read_spec(model), LoraSpec(), 4, True, 2, 4, 64, 64, gpu=False), 2 * GB)
    with LiveBytes() as count:
        policy = assemble(model, Hardware(CPU, torch.float32), LoraSpec(), nf4=True)
        verify(policy, list(range(5, 29)), 128, plan.work.trial_plan(plan.choices.rollout), plan.choices.update)
    assert 0.5 * plan.tensors("load") < count.peak <= plan.tensors("load")


@pytest.mark.slow
@pytest.mark.parametrize("nf4", [True, False])
def test_the_fp32_reference_of_the_checks_stays_within_the_load_phase(nf4, monkeypatch):
    """A layer of 2^23 weights, whole in fp32, would not fit."""
    monkeypatch.setattr(whole_model, "LOGPROB_TOLERANCE", {torch.float16: 0})
    monkeypatch.setattr(whole_model, "GRADIENT_TOLERANCE", {torch.float16: 0})
    monkeypatch.setattr(whole_model, "TRIES", 1)
    model = skeleton(tiny.config(hidden_size=1024, intermediate_size=8192, num_hidden_layers=1))
    plan = make_plan(Workload(read_spec(model), LoraSpec(), 2, nf4, 2, 4, 64, 64, gpu=False), 2 * GB)
    with LiveBytes() as count:
        policy = assemble(model, Hardware(CPU, torch.float16), LoraSpec(), nf4)
        with trial_adapter(policy.adapter):
            assert whole_model.logprob_problem(policy, list(range(5, 11)), 2**20) is None
            assert "even in fp32" in whole_model.gradient_problem(policy, list(range(5, 11)), plan.choices.update)
    assert count.peak <= plan.tensors("load")
