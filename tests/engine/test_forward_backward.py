"""A step's raw gradient against a naive one: stock PEFT, a padded batch, full logits, the formula written out."""

import random

import pytest
import tiny
import torch

from benchmarks.count import update_pass
from grpo_lite.base.choices import UpdatePlan
from grpo_lite.engine.forward_backward import micro_batches
from grpo_lite.engine.training_sample import Sample
from grpo_lite.model import block_attention, fused_decoder, linear
from grpo_lite.model.packing import pack_groups
from grpo_lite.objective import Objective
from grpo_lite.rollout.trajectory import Trajectory

TEMPERATURE, BETA = 0.7, 0.3
PLANS = [
    UpdatePlan(10_000, 512, 0),
    UpdatePlan(176, 7, 2),
    UpdatePlan(85, 3, 1, host_activations=True),
    UpdatePlan(0, 16, 2),
    UpdatePlan(176, 16, 2, host_activations=True, mlp_chunk=23),
]


def make_samples():
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(3, tiny.VOCABULARY) for _ in range(count)]

    prefix = [*ids(4), 2, *ids(60)]  # the stop id inside a prompt stays attended
    prompts = [prefix + ids(6), prefix + ids(1), ids(1), ids(2)]
    lengths = [[1, 2, 9, 20], [3, 5], [4, 1], [6, 2]]
    samples = [
        Sample.of(prompt, Trajectory.single_turn([*ids(n - 1), 2]), rng.gauss(0, 1), 1 / (n * 10))
        for prompt, group in zip(prompts, lengths)
        for n in group
    ]
    # One of several turns: 7 of its 20 tokens are an observation.
    mask = [at not in range(5, 12) for at in range(20)]
    episode = Trajectory(samples[3].tokens, [0.0] * 13, mask, False)
    samples[3] = Sample.of(samples[3].prompt, episode, samples[3].advantages[0], 1 / 130)
    return samples


def naive(stock, samples, loss_scale=1):
    rows = [[*s.prompt, *s.tokens] for s in samples]
    width = max(map(len, rows))
    ids = torch.tensor([row + [2] * (width - len(row)) for row in rows], device=tiny.DEVICE)
    attended = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=tiny.DEVICE)

    def logprobs():
        logits = stock(input_ids=ids, attention_mask=attended).logits[:, :-1].float() / TEMPERATURE
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    with torch.no_grad(), stock.disable_adapter():
        reference = logprobs()
    policy, loss = logprobs(), 0
    for at, (sample, row) in enumerate(zip(samples, rows)):
        span = slice(len(sample.prompt) - 1, len(row) - 1)
        r, d = (policy[at, span] - policy[at, span].detach()).exp(), reference[at, span] - policy[at, span]
        surrogate = torch.min(r * sample.advantages[0], r.clamp(0.8, 1.2) * sample.advantages[0])
        loss = loss + (-surrogate + BETA * (d.exp() - d - 1))[sample.mask].mean() / len(samples)
    (loss * loss_scale).backward()
    return loss.item(), {key: parameter.grad / loss_scale for key, parameter in tiny.trainable(stock).items()}


def assert_same_gradient(policy, stock, plans=PLANS, tolerance=2e-4):
    loss, expected = naive(stock, make_samples())
    flat = torch.cat([expected[key].flatten() for key in policy.adapter.trained])
    assert flat.norm() > 0.05
    for plan in plans:
        sums = update_pass(policy, make_samples(), Objective(beta=BETA), TEMPERATURE, plan)
        assert sums[0].item() == pytest.approx(loss, rel=tolerance, abs=tolerance)
        assert (policy.adapter.grad - flat).norm() <= tolerance * flat.norm(), plan


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "cohere", "granite", "phi", *tiny.TODAYS])
def test_shared_prompt_gradient_equals_naive(family):
    base = tiny.model(family)
    policy = tiny.policy(base)
    assert policy.paths.shared_prompts and policy.paths.fused_attention
    assert_same_gradient(policy, tiny.stock(base, policy))


@pytest.mark.falls_back
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_wrong_layers_of_ours_fall_back_to_the_stock_ones(family, monkeypatch, caplog):
    monkeypatch.setattr(fused_decoder, "silu", lambda x, inplace=False: x.tanh())
    base = tiny.model(family)
    policy = tiny.policy(base)
    assert policy.paths.shared_prompts and not policy.paths.fused_decoder and "transformers' modules" in caplog.text
    assert_same_gradient(policy, tiny.stock(base, policy))


@pytest.mark.falls_back
def test_a_wrong_fused_kernel_falls_back_to_tiles(monkeypatch, caplog):
    fused = block_attention.fused_kernel(tiny.DEVICE)
    backward = fused.backward
    monkeypatch.setattr(fused, "backward", lambda *args: [2 * grad for grad in backward(*args)])
    base = tiny.model()
    policy = tiny.policy(base)
    assert policy.paths.shared_prompts and not policy.paths.fused_attention and "tiled attention" in caplog.text
    assert_same_gradient(policy, tiny.stock(base, policy), PLANS[:1])


@pytest.mark.falls_back
def test_a_head_that_does_more_than_project_uses_the_models_own_logits(caplog):
    base = tiny.model()
    base.lm_head.register_forward_pre_hook(lambda _, args: (args[0] / 3,))
    policy = tiny.policy(base)
    assert policy.head is None and "full logits" in caplog.text
    assert_same_gradient(policy, tiny.stock(base, policy), PLANS[:1])


def test_embeddings_and_head_stay_16_bit_and_frozen():
    policy = tiny.policy(tiny.model("qwen2"), nf4=True, dtype=torch.bfloat16)
    assert {(p.dtype, p.requires_grad) for p in policy.model.parameters()} == {(torch.bfloat16, False)}
    assert policy.head.weight is policy.model.get_input_embeddings().weight


def test_tiled_attention_gradient_equals_naive(monkeypatch):
    monkeypatch.setattr(block_attention, "TILE_ELEMENTS", 200)
    base = tiny.model()
    policy = tiny.policy(base)
    policy = policy.taking(fused_attention=False)
    assert_same_gradient(policy, tiny.stock(base, policy))


def test_triton_gradient_equals_naive():
    pytest.importorskip("triton")
    base = tiny.model("gemma2")
    policy = tiny.policy(base, backend="triton")
    assert policy.paths.loss_kernels == "triton"
    assert_same_gradient(policy, tiny.stock(base, policy), PLANS[:2])


@pytest.mark.falls_back
@pytest.mark.parametrize("family", ["bloom", "lfm2_moe"])
def test_unbatched_fallback_says_so_and_equals_naive(family, caplog):
    base = tiny.model(family)
    policy = tiny.policy(base)
    assert not policy.paths.shared_prompts and "unbatched fallback" in caplog.text
    assert_same_gradient(policy, tiny.stock(base, policy))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("part_elements", [linear.PART_ELEMENTS, 3000])
def test_nf4_gradient_equals_stock_bitsandbytes(family, part_elements, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "PART_ELEMENTS", part_elements)
    base = tiny.model(family)
    base.save_pretrained(tmp_path)
    quantised = tiny.in_nf4(tmp_path, torch.float32)
    policy = tiny.policy(base, nf4=True)
    assert all(
        layer.stored.dtype == torch.uint8 and layer.quant_state.nested for layer in policy.adapter.linears.values()
    )
    assert_same_gradient(policy, tiny.stock(quantised, policy))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_gradient_is_close(dtype):
    base = tiny.model()
    policy = tiny.policy(base, dtype=dtype)
    assert_same_gradient(policy, tiny.stock(base, policy), [*PLANS[:2], PLANS[-1]], 40 * torch.finfo(dtype).eps)
    assert policy.paths.shared_prompts and policy.adapter.grad.dtype == torch.float32


def test_dropout_is_off():
    policy = tiny.policy(tiny.model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3).train())
    first, second = (policy.logprobs([([5, 6, 7], [[8, 9, 10]])], 1.0, PLANS[1])[0] for _ in range(2))
    assert first.requires_grad and torch.equal(first, second)


def test_checkpointing_recomputes_and_is_undone():
    policy, calls = tiny.policy(), []
    first = policy.model.base_model.layers[0].self_attn.q_proj
    product = first.product
    first.product = lambda *args: calls.append(1) or product(*args)
    for layers, expected in ((2, 2), (0, 1)):
        calls.clear()
        update_pass(policy, make_samples(), Objective(beta=0), 1.0, UpdatePlan(10_000, 64, layers))
        assert len(calls) == expected


def test_each_prompt_and_the_common_prefix_go_through_once_without_padding():
    prefix = list(range(100, 170))
    packed = pack_groups([([*prefix, 1, 2, 3], [[4, 5], [6]]), ([*prefix, 7, 8], [[9, 10, 11]])])
    assert packed.ids == [*prefix, 1, 2, 7, 3, 4, 3, 8, 9, 10]
    assert packed.positions == [*range(70), 70, 71, 70, 72, 73, 72, 71, 72, 73]


@pytest.mark.parametrize("limit", [0, 20, 85, 176, 1000])
def test_micro_batches_keep_to_their_tokens(limit):
    samples = make_samples()
    batches = list(micro_batches(samples, limit))
    assert [sample for batch in batches for sample in batch] == samples
    for batch in batches:
        tokens = sum(len(p) - 1 for p in {tuple(s.prompt) for s in batch}) + sum(len(s.tokens) for s in batch)
        assert tokens <= limit or len(batch) == 1


@pytest.mark.parametrize(("limit", "count"), [(160, 1), (159, 2), (130, 2), (115, 4), (0, 8)])
def test_micro_batches_count_a_common_prefix_once(limit, count):
    prompts = [[1] * 100 + [first] * 6 for first in range(2, 6)]
    samples = [Sample.of(prompt, Trajectory.single_turn([9] * 5), 1.0, 1.0) for prompt in prompts for _ in range(2)]
    batches = list(micro_batches(samples, limit))
    assert len(batches) == count and [sample for batch in batches for sample in batch] == samples
    for batch in batches:
        groups = [(p, [s.tokens for s in batch if s.prompt is p]) for p in prompts]
        assert len(pack_groups([group for group in groups if group[1]]).ids) <= max(limit, 110)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "gemma2", "gpt2", "phi", tiny.falling_back("lfm2_moe"), "gemma4_text"]
)
def test_an_int8_head_has_the_gradient_of_a_stock_model_with_its_values(family):
    base = tiny.model(family)
    policy = tiny.policy(base, int8_head=True)
    assert policy.head.weight.dtype == torch.int8 and policy.paths.shared_prompts == (family != "lfm2_moe")
    tiny.round_head(base)
    assert_same_gradient(policy, tiny.stock(base, policy), PLANS[:2])


def test_in_chunks_no_mlp_sees_the_whole_micro_batch():
    policy, rows = tiny.policy(), []
    up = policy.model.base_model.layers[0].mlp.up_proj
    product = up.product
    up.product = lambda x, *rest: rows.append(len(x)) or product(x, *rest)
    update_pass(policy, make_samples(), Objective(), 1.0, UpdatePlan(10_000, 64, 2, mlp_chunk=23))
    assert max(rows) <= 23 and len(rows) > 12
