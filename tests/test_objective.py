import math

import pytest
import torch

from grpo_lite.engine.optimizer import learning_rate
from grpo_lite.objective import group_advantages, group_levels, grpo_loss

NAN = math.nan


def batch():
    generator = torch.Generator().manual_seed(0)
    logp, old, ref = -torch.rand(3, 2, 4, 20, generator=generator, dtype=torch.float64)
    mask = torch.arange(20) < torch.tensor([[1, 2, 9, 20], [3, 3, 7, 1]])[..., None]
    return logp.requires_grad_(), old, ref, torch.randn(2, 4, generator=generator, dtype=torch.float64), mask


def test_advantages_follow_the_formula():
    rewards = torch.tensor([[0.0, 1.0, 1.0, 4.0], [2.0, 0.0, 0.0, 0.0]])
    centred = rewards - rewards.mean(1, keepdim=True)
    torch.testing.assert_close(group_advantages(rewards), centred / (rewards.std(1, keepdim=True) + 1e-4))
    torch.testing.assert_close(group_advantages(rewards, "batch"), centred / (rewards.std() + 1e-4))
    torch.testing.assert_close(group_advantages(rewards, "none"), centred)


def test_dividing_by_the_mean_is_maxrl_and_keeps_the_rewards_scale_whatever_their_zero():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 0, 1], [1, 0, torch.nan, 0]])
    mean = rewards.nanmean(-1, keepdim=True)
    expected = ((rewards - mean) / mean).nan_to_num(0)
    torch.testing.assert_close(group_advantages(rewards, "mean"), expected)
    torch.testing.assert_close(group_advantages(0.1 * rewards - 5, "mean"), 0.1 * expected, atol=1e-5, rtol=0)
    last_bit = torch.tensor([[1, 1, 1, 1 + 2**-52]], dtype=torch.float64)
    assert group_advantages(last_bit, "mean").abs().max() < 1e-14


def test_a_groups_level_is_its_share_of_successes_on_any_scale():
    rewards = torch.tensor([[1, 0, 0, 0], [7, 7, -1, 7], [2, 3, NAN, 4], [0.1] * 4, [NAN] * 4], dtype=torch.float64)
    assert group_levels(rewards).tolist() == [0.25, 0.75, 0.5, 1, 1]


@pytest.mark.parametrize("scale", ["group", "batch", "mean", "none"])
def test_flat_groups_get_exactly_0(scale):
    rewards = torch.tensor([[0.35] * 7, [0.1] * 7, [1e9 / 3] * 7], dtype=torch.float64)
    assert not group_advantages(rewards, scale).any() and not group_advantages(rewards.float(), scale).any()


def test_unscored_completions_leave_the_baseline():
    rewards = torch.tensor([[1, NAN, 1, 1], [NAN] * 4, [NAN, 3, NAN, NAN], [0, NAN, 2, NAN]])
    expected = torch.zeros(4, 4)
    expected[3, 0], expected[3, 2] = -1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)
    torch.testing.assert_close(group_advantages(rewards), expected)


def test_loss_and_gradient_follow_the_paper():
    logp, old, ref, advantages, mask = batch()
    r, d, a = (logp - old).exp(), ref - logp, advantages[..., None]
    tokens = -torch.min(r * a, r.clamp(0.8, 1.2) * a) + 0.04 * (d.exp() - d - 1)
    expected = ((tokens * mask).sum(-1) / mask.sum(-1)).mean()
    got = grpo_loss(logp, old, ref, advantages, mask)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logp) for loss in (got, expected)))


@pytest.mark.parametrize(
    "options", [{}, {"loss_type": "sapo"}, {"loss_type": "cispo"}, {"ratio": "sequence", "kl_correction": True}]
)
@pytest.mark.parametrize("junk", [-200.0, 200.0, NAN, -math.inf])
def test_junk_under_the_mask_changes_nothing(junk, options):
    logp, old, ref, advantages, mask = batch()
    clean = grpo_loss(logp, old, ref, advantages, mask, **options)
    dirty = grpo_loss(logp, old.masked_fill(~mask, junk), ref.masked_fill(~mask, junk), advantages, mask, **options)
    assert clean == dirty and torch.equal(*(torch.autograd.grad(loss, logp)[0] for loss in (clean, dirty)))


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "sapo", "cispo"])
def test_masked_completions_leave_the_denominator_and_an_empty_batch_is_0(loss_type):
    logp, old, ref, advantages, mask = batch()
    mask[1] = False
    half = grpo_loss(logp[:1], old[:1], ref[:1], advantages[:1], mask[:1], loss_type=loss_type)
    torch.testing.assert_close(grpo_loss(logp, old, ref, advantages, mask, loss_type=loss_type), half)
    assert grpo_loss(logp, old, ref, advantages, torch.zeros_like(mask), loss_type=loss_type) == 0


def test_a_healthy_first_step_has_loss_0_and_a_gradient():
    logp = torch.full((1, 2, 3), -1.0, requires_grad=True)
    advantages = group_advantages(torch.tensor([[0.0, 1.0]]))
    loss = grpo_loss(logp, logp.detach(), logp.detach(), advantages, torch.ones(1, 2, 3))
    loss.backward()
    assert abs(loss) < 1e-7 and logp.grad.norm() > 0.1


@pytest.mark.parametrize("corrected", [False, True])
def test_which_kl_the_gradient_descends_by_enumeration(corrected):
    logits = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64, requires_grad=True)
    logp, ref = logits.log_softmax(0), torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64).log()
    one = torch.ones(1, 1, 1)
    losses = [
        grpo_loss(p * one, p.detach() * one, r * one, 0 * one[0], one, beta=1, kl_correction=corrected)
        for p, r in zip(logp, ref)
    ]
    expectation = (logp.detach().exp() * torch.stack(losses)).sum()
    from_policy, from_reference = (logp.exp() * (logp - ref)).sum(), (ref.exp() * (ref - logp)).sum()
    torch.testing.assert_close(expectation, from_policy)
    exact = from_policy if corrected else from_reference
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (expectation, exact)))


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_match_transformers_after_a_warm_up_that_wastes_no_step(schedule):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    stock = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 4, 20)
    rates = [learning_rate(step, 2.0, 4, 20, schedule) for step in range(1, 21)]
    assert rates[:4] == [0.5, 1.0, 1.5, 2.0]
    assert rates[4:] == pytest.approx([2.0 * stock.lr_lambdas[0](done) for done in range(4, 20)])
