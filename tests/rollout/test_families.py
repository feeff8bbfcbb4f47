"""What today's families add to a rollout: recurrent state that forks, and rings for sliding windows."""

import pytest
import tiny
import torch
from rollouts import PREFIXED, STOPS, WIDE, requests, same_samples, sampler_logprobs, tokens
from test_graphs import calls  # noqa: F401
from test_scheduler import play

from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import read_spec
from grpo_lite.rollout.cache import PAGE, cache_bytes_for, layout_of
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.sampling import sample_tokens
from grpo_lite.rollout.trajectory import SamplingParams

HYBRIDS = ["qwen3_5_text", "lfm2"]


@pytest.mark.parametrize("graphs", [tiny.slow(False), True])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "mistral", *HYBRIDS])
def test_long_completions_that_give_way_match_one_stock_forward(family, graphs, calls):  # noqa: F811
    base = tiny.model(family)
    policy = tiny.policy(base).taking(graphs=graphs, dequantised_weights=False)
    layout = layout_of(policy.spec)
    assert family in HYBRIDS or (layout.ring_tables and layout.ring_pages * PAGE < 150)
    plan = RolloutPlan(4, 2, 200, cache_bytes_for(policy.spec, 4, [42, 32], [200, 200, 150]))
    rollout = Sampler(policy).sample(requests(PREFIXED[2:]), SamplingParams(2, 200, ()), plan)
    assert rollout.recomputed_tokens > 100
    expected = tiny.stock_logprobs(tiny.stock(base, policy), rollout.groups)
    assert sampler_logprobs(rollout.groups) == pytest.approx(expected, abs=5e-4)


def test_a_sliding_layers_cache_stops_growing():
    spec = read_spec(skeleton(shape_config("gemma-3-1b")))
    assert cache_bytes_for(spec, 2, [], [8192]) < 0.25 * 8192 * spec.state_per_token * 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_prompt_is_computed_once_however_few_rows_there_are(family):
    policy, seen = tiny.policy(tiny.model(family), graphs=False), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    groups = tiny.sample(policy, requests(PREFIXED), SamplingParams(5, 12, STOPS), RolloutPlan(3, 2, 100, 2**25))
    sampled = sum(len(completion) for group in tokens(groups) for completion in group)
    assert sum(seen) == PAGE + sum(len(prompt) - 1 - PAGE for prompt in PREFIXED) + sampled
    seen.clear()
    policy.logprobs(list(zip(PREFIXED, tokens(groups))), 1.0, UpdatePlan(0, 64, 0))
    assert seen == [sum(len(prompt) - 1 for prompt in PREFIXED) + sampled]


@torch.no_grad()
@pytest.mark.parametrize("family", HYBRIDS)
def test_neither_a_graphs_check_nor_steps_past_a_stop_advance_the_state(family, calls):  # noqa: F811
    base = tiny.model(family)
    policy = tiny.policy(base).taking(graphs=True, dequantised_weights=False)
    for plan, delay in ((WIDE, 3), (RolloutPlan(3, 2, 10, cache_bytes_for(policy.spec, 4, [42, 90])), 20)):
        scheduler, groups = play(policy, plan, delay)
        assert "warm up" in calls and (scheduler.recomputed_tokens == 0) == (plan is WIDE)
        assert sampler_logprobs(groups) == pytest.approx(
            tiny.stock_logprobs(tiny.stock(base, policy), groups), abs=5e-4
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.TODAYS)
def test_in_16_bits_the_sampler_is_as_near_to_fp32_as_the_stock_model_is(family, dtype):
    base = tiny.model(family)
    policy = tiny.policy(base, dtype=dtype)
    assert policy.paths.shared_prompts and policy.paths.fused_decoder == policy.spec.fused_decoder
    groups = tiny.sample(policy, requests(PREFIXED), SamplingParams(2, 16, ()), WIDE)
    exact = torch.tensor(tiny.stock_logprobs(tiny.stock(base, policy), groups))
    stock = torch.tensor(tiny.stock_logprobs(tiny.stock(base.to(dtype), policy), groups))
    assert (torch.tensor(sampler_logprobs(groups)) - exact).abs().mean() < 1.5 * (stock - exact).abs().mean()


@pytest.mark.parametrize("family", ["qwen3_5_text", "phi4_mini"])
def test_tritons_kernels_decode_the_same(family):
    policy, params = tiny.policy(tiny.model(family), backend="torch"), SamplingParams(1, 3, ())
    expected, got = (
        tiny.sample(x, requests(PREFIXED[:2]), params, WIDE) for x in (policy, policy.taking(decode_kernels="triton"))
    )
    assert same_samples(tokens(got), tokens(expected))
    assert sampler_logprobs(got) == pytest.approx(sampler_logprobs(expected), abs=1e-4)


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.6, 0), (0.95, 0), (1.0, 3)])
def test_min_p_samples_what_transformers_keeps(top_p, top_k):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = torch.tensor([[0.05, 0.3, 0.02, 0.25, 0.08, 0.2, 0.1]]).log()
    kept = MinPLogitsWarper(0.3)(None, TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 7)(None, logits)))
    uniforms = (torch.arange(1000)[:, None] + 0.5) / 1000
    chosen, _ = sample_tokens(logits.repeat(1000, 1), uniforms, SamplingParams(1, 1, (), 1.0, top_p, top_k, min_p=0.3))
    assert (chosen[:, 0].bincount(minlength=7) / 1000).tolist() == pytest.approx(kept.softmax(-1)[0].tolist(), abs=2e-3)
