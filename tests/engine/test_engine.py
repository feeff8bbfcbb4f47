"""The engine's interface, and what happens when memory or float16 runs out."""

import dataclasses
import gc
import math

import pytest
import tiny
import torch

from benchmarks.count import LiveBytes, update_pass, worst_requests, worst_samples
from grpo_lite import RunError
from grpo_lite.base.choices import GB, Choices, RolloutPlan, UpdatePlan
from grpo_lite.engine import engine, forward_backward
from grpo_lite.engine.engine import Engine
from grpo_lite.engine.forward_backward import accumulate
from grpo_lite.engine.optimizer import Optimizer
from grpo_lite.engine.training_sample import Sample, with_logp_old
from grpo_lite.objective import Objective
from grpo_lite.planner.shrinking import smaller_rollout
from grpo_lite.rollout import weights
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import SamplingParams, Trajectory

ROOMY = Choices(RolloutPlan(12, 3, 100, GB // 8), RolloutPlan(4, 4, 100, 0), UpdatePlan(60, 64, 0))


def make_engine(dtype=torch.float32, choices=ROOMY):
    policy = tiny.policy(nf4=True, dtype=dtype)
    return Engine(policy, choices, Optimizer(policy.adapter, 0.01, 1.0, choices.host_optimizer))


def take_step(made, rate=1e-3):
    groups = made.sample(worst_requests(3, 12), SamplingParams(4, 6, ())).groups
    samples = [Sample.of(g.prompt, c, at - 1.5, 1 / 72) for g in groups for at, c in enumerate(g.completions)]
    gradient = made.forward_backward(made.with_reference(samples, 1.0), Objective(), 1.0)
    raw = made.policy.adapter.grad / made.loss_scale.value
    made.optim_step(gradient, rate)
    return raw


@pytest.mark.parametrize("steps", [10, tiny.slow(200)])
def test_memory_is_flat_over_many_steps(steps):
    def held():
        gc.collect()
        return sum(t.untyped_storage().nbytes() for t in gc.get_objects() if type(t) is torch.Tensor)

    made = make_engine()
    take_step(made)
    before, peaks = held(), []
    for step in range(steps):
        if step in (0, steps - 1):
            with LiveBytes(tiny.DEVICE.type) as count:
                take_step(made)
            peaks.append((count.peak, count.live))
        else:
            take_step(made)
    assert peaks[0] == peaks[1] and peaks[0][1] == made.policy.adapter.grad.nbytes and held() <= before


def failing(function, calls_that_fail):
    calls = []

    def wrapper(*args):
        calls.append(None)
        result = function(*args)  # the work is done first, so that partial gradients are left behind
        if len(calls) in calls_that_fail:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    return wrapper


@pytest.mark.falls_back
def test_running_out_of_memory_gives_the_same_update(monkeypatch, caplog):
    calm, troubled = make_engine(), make_engine(choices=dataclasses.replace(ROOMY, host_optimizer=True))
    expected = take_step(calm)
    monkeypatch.setattr(Sampler, "sample", failing(Sampler.sample, {1, 2, 3, 4}))
    monkeypatch.setattr(forward_backward, "_backward", failing(forward_backward._backward, {2, 4}))
    torch.testing.assert_close(take_step(troubled), expected, rtol=1e-3, atol=1e-6)
    assert (troubled.policy.adapter.weights - calm.policy.adapter.weights).norm() < 1e-3
    assert troubled.choices.rollout.width == 6 and troubled.choices.update == UpdatePlan(0, 32, 2)
    assert caplog.text.count("Out of memory") == 6


def test_a_small_overrun_costs_only_part_of_the_kv_cache():
    assert smaller_rollout(RolloutPlan(32, 4, 1024, 2 * GB)) == RolloutPlan(32, 4, 1024, 3 * GB // 2)


@pytest.mark.falls_back
def test_at_the_floor_it_stops_with_a_checkpoint_and_advice(cli, project, monkeypatch):
    monkeypatch.setattr(engine, "accumulate", failing(accumulate, range(4 + torch.cuda.is_available(), 99)))
    printed = cli("train", "recipe.yaml", "--out", "run", status=1)
    assert "raise runtime.memory" in printed.err and "Step 3 is saved" in printed.err
    assert (project / "run/checkpoints/step-000003/state.json").exists()


@pytest.mark.falls_back
def test_the_rehearsal_meets_the_worst_case_first(monkeypatch):
    made, sizes = make_engine(), []
    before = made.policy.adapter.weights.clone()
    made.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    monkeypatch.setattr(forward_backward, "_backward", failing(forward_backward._backward, {1}))
    made.rehearse(11, 7)
    assert sizes == [59, 59] and made.choices.update.checkpointed_layers == 2
    assert made.policy.adapter.weights.equal(before)


def test_float16_overflow_is_redone_at_a_lower_scale():
    steady, overflowing = make_engine(torch.float16), make_engine(torch.float16)
    overflowing.loss_scale.value = 2.0**30
    expected, got = take_step(steady), take_step(overflowing)
    assert 2**10 < overflowing.loss_scale.value < 2**30 and overflowing.optimizer.steps == 1
    assert (got - expected).norm() < 0.01 * expected.norm()


def test_loss_scaling_rescues_small_float16_gradients():
    (group,) = make_engine().sample(worst_requests(1, 12), SamplingParams(2, 6, ())).groups

    def gradient(dtype, scale):
        policy, samples = tiny.policy(dtype=dtype), [Sample.of(group.prompt, c, 1.0, 1e-7) for c in group.completions]
        update_pass(policy, samples, Objective(), 1.0, ROOMY.update, scale)
        return policy.adapter.grad / scale

    exact = gradient(torch.float32, 1)
    scaled, unscaled = ((gradient(torch.float16, scale) - exact).norm() / exact.norm() for scale in (2**14, 1))
    assert scaled < 0.02 and unscaled > 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_a_non_finite_gradient_never_reaches_the_weights(dtype, junk):
    made = make_engine(dtype)
    before = made.policy.adapter.weights.clone()
    next(iter(made.policy.adapter.trained.values())).register_hook(lambda grad: grad + junk)
    with pytest.raises(RunError, match="not finite 5 times"):
        for _ in range(5):
            take_step(made)
    assert made.policy.adapter.weights.equal(before) and not any(t.any() for t in made.optimizer.state.values())


def test_clipped_adamw_equals_torchs():
    made = make_engine()
    plain = made.policy.adapter.weights.clone()
    stock = torch.optim.AdamW([plain], lr=1e-3, weight_decay=0.01)
    made.optimizer.max_grad_norm = 0.1
    for _ in range(3):
        plain.grad = take_step(made)
        assert torch.nn.utils.clip_grad_norm_([plain], 0.1) > 0.1
        stock.step()
    torch.testing.assert_close(made.policy.adapter.weights, plain)


@pytest.mark.falls_back
def test_a_kept_kv_cache_is_the_first_to_go_when_the_update_runs_out_of_memory(monkeypatch):
    made = make_engine(choices=dataclasses.replace(ROOMY, rollout=dataclasses.replace(ROOMY.rollout, keep=True)))
    made.sampler.kept = object()
    monkeypatch.setattr(forward_backward, "_backward", failing(forward_backward._backward, {1}))
    made.forward_backward(worst_samples(1, 2, 5, 5), Objective(beta=0), 1.0)
    assert made.sampler.kept is None and made.choices == ROOMY


@pytest.mark.parametrize("nf4", [True, False])
def test_evaluation_never_samples_through_a_lossy_merge(nf4, monkeypatch):
    """A 16-bit base is rounded already, so no phase may merge into it; NF4 merges in fp32."""
    policy, merged = tiny.policy(nf4=nf4, dtype=torch.bfloat16), []
    made = Engine(policy, dataclasses.replace(ROOMY, evaluation=ROOMY.rollout), Optimizer(policy.adapter, 0.0, 1.0))
    product = weights.linear
    monkeypatch.setattr(weights, "linear", lambda *args: merged.append(args[1]) or product(*args))
    layer = policy.fused.layers[0].mixer.out
    exact = torch.cat([rows for _, rows in layer.unrounded_chunks()]) + layer.scale * layer.pair[1] @ layer.pair[0]
    for phase, temperature in (("evaluation", 0.0), ("rollout", 1.0)):  # greedy, and pass@k
        merged.clear()
        made.sample(worst_requests(1, 12), SamplingParams(2, 2, (), temperature), phase)
        assert (merged[1] != exact.bfloat16()).float().mean() < 0.001 if nf4 else not merged


def test_the_gradient_takes_no_memory_while_decoding(monkeypatch):
    made, seen, sample = make_engine(), [], Sampler.sample
    adapter = made.policy.adapter
    monkeypatch.setattr(
        Sampler, "sample", lambda *args: seen.extend(x.grad for x in adapter.trained.values()) or sample(*args)
    )
    for _ in range(2):
        assert take_step(made).any()
    assert seen and all(grad is None for grad in seen)


def sampled(made):
    (group,) = made.sample(worst_requests(1, 12), SamplingParams(2, 6, ())).groups
    return [Sample.of(group.prompt, completion, at - 0.5, 1 / 12) for at, completion in enumerate(group.completions)]


def test_samples_of_an_earlier_policy_need_their_old_logprobs_and_are_then_clipped():
    made, loss = make_engine(), Objective(beta=0)
    samples = sampled(made)
    old = made.logprobs(samples, 1.0)
    first = made.forward_backward(samples, loss, 1.0)
    torch.testing.assert_close(first.logprobs, old)
    made.optim_step(first, 0.05)
    with pytest.raises(ValueError, match="logp_old"):
        made.forward_backward(samples, loss, 1.0)

    later = made.forward_backward(with_logp_old(samples, old), loss, 1.0)
    ratios = (torch.cat(later.logprobs) - torch.cat(old)).exp().cpu()
    advantages = torch.tensor([value for sample in samples for value in sample.advantages])
    expected = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    assert later.sums["loss"] == pytest.approx(expected.item(), abs=1e-5) and later.sums["clipped"] > 0


def test_reference_logprobs_are_the_base_models_and_a_kl_term_needs_them():
    base = tiny.model()
    policy = tiny.policy(base)
    made = Engine(policy, ROOMY, Optimizer(policy.adapter, 0.0, 1.0))
    samples, stock = sampled(made), tiny.stock(base, policy)
    with pytest.raises(ValueError, match="logp_ref"):
        made.forward_backward(samples, Objective(), 1.0)
    for sample in made.with_reference(samples, 1.0):
        ids = policy.tensor([[*sample.prompt, *sample.tokens]])
        with torch.no_grad(), stock.disable_adapter():
            logp = stock(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])
        torch.testing.assert_close(sample.logp_ref, logp[-6:, 0], atol=1e-4, rtol=1e-4)


def test_each_token_has_its_own_advantage_and_weight():
    made = make_engine()
    sample = sampled(made)[0]

    def gradient(sample):
        made.forward_backward([sample], Objective(beta=0), 1.0)
        return made.policy.adapter.grad.clone()

    uneven = dataclasses.replace(sample, advantages=[3, 3, 0, 0, 1, 1], weights=[1, 1, 1, 1, 0, 0])
    first_two = Sample.of(sample.prompt, Trajectory.single_turn(sample.tokens[:2]), 3.0, 1.0)
    torch.testing.assert_close(gradient(uneven), gradient(first_two), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("batched", [True, False])
def test_a_request_has_its_own_count_and_cap(batched):
    made = make_engine()
    policy = made.policy.taking(shared_prompts=batched, fused_decoder=batched)
    made, (first, second) = Engine(policy, ROOMY, made.optimizer), worst_requests(2, 12)
    requests = [dataclasses.replace(first, n=5, max_new_tokens=3), dataclasses.replace(second, max_new_tokens=40)]
    mixed = made.sample(requests, SamplingParams(2, 6, ())).groups
    assert [[x.length for x in group.completions] for group in mixed] == [[3] * 5, [40] * 2]
    for group, request, size in zip(mixed, (first, second), ((5, 3), (2, 40))):
        (alone,) = made.sample([request], SamplingParams(*size, ())).groups
        assert [x.tokens for x in group.completions] == [x.tokens for x in alone.completions]
