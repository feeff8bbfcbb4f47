"""Launches and decode steps on the GPU's path, counted on the meta device."""

import dataclasses

import pytest

from benchmarks import cache, launches
from benchmarks.count import fake_tensors, update_pass, worst_samples
from benchmarks.memory import recipe_plan, row_plan
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.engine.forward_backward import micro_batches
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective


def count(layers, checkpointed, plan, samples):
    config = shape_config("1.5B")
    config.num_hidden_layers, config.layer_types = layers, config.layer_types[:layers]
    model = skeleton(config)
    with fake_tensors():
        policy = assemble(model, launches.GPU, LoraSpec(), nf4=True)
        with launches.counting() as update:
            update_pass(policy, samples, Objective(), 1.0, dataclasses.replace(plan, checkpointed_layers=checkpointed))
        return launches.decode_step(policy).total(), update.total()


def test_launches_of_qwen_1_5b_in_5_gb():
    """Layers are alike, so two and three give the count for 28. `benchmarks.launches` runs them all."""
    pytest.importorskip("triton")
    plan = row_plan("1.5B", 512, 5, prompt_tokens=320).choices.update
    batches = list(micro_batches(worst_samples(4, 8, 320, 512), plan.micro_batch_tokens))
    two, three, recomputed = (
        count(*case, plan, worst_samples(1, len(batches[0]), 320, 512)) for case in ((2, 0), (3, 0), (3, 1))
    )
    decode, update = (small + 26 * (large - small) for small, large in zip(two, three))
    update += plan.checkpointed_layers * (recomputed[1] - three[1])
    assert decode == 310  # as docs/performance.md says
    assert len(batches) * update == pytest.approx(31_631, rel=0.02)


def test_qwen3_4b_in_5_gb_decodes_all_its_completions_at_once_and_finishes_at_the_cap():
    lengths = cache.gsm8k_like_lengths(seed=0)
    (steps, _), (worst, recomputed) = cache.decode_steps([lengths, [1024] * 32])
    assert max(lengths) <= steps <= 800
    assert 1024 < worst < 6144 and recomputed > 0  # six rows at a time would take 6,144 steps


@pytest.mark.parametrize(("budget", "most_steps"), [(5, 2120), (4.6, 2240)])
def test_gpu_6gb_evaluates_32_rows_at_a_time(budget, most_steps):
    """Twelve at a time, these take 5,256 steps."""
    config, plan = recipe_plan("card-6gb", budget)
    lengths = cache.gsm8k_like_lengths(seed=0, count=200)
    ((steps, _),) = cache.count_steps(config, plan.choices.evaluation, 1, 100, [lengths])
    assert plan.choices.evaluation.width == plan.choices.rollout.width == 32 and steps <= most_steps
    assert plan.tensors("eval") <= plan.tensors() and plan.fits
