import contextlib
import dataclasses
import gc

import pytest
import tiny
import torch
from rollouts import (
    NARROW,
    PREFIXED,
    PROMPTS,
    STOPS,
    WIDE,
    requests,
    same_samples,
    sampler_logprobs,
    tokens,
    trainer_logprobs,
)

from grpo_lite import RunError
from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.rollout.cache import PagedCache
from grpo_lite.rollout.sampling import sample_tokens
from grpo_lite.rollout.trajectory import Request, SamplingParams
from grpo_lite.rollout.weights import DecodingWeights


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.TODAYS, *map(tiny.falling_back, ("bloom", "lfm2_moe"))])
def test_greedy_equals_stock_generate(family):
    base = tiny.model(family)
    policy = tiny.policy(base)
    stock = tiny.stock(base, policy)
    assert policy.paths.shared_prompts == (family not in ("bloom", "lfm2_moe"))
    assert policy.paths.fused_decoder == (
        policy.paths.shared_prompts and not family.startswith(("gemma", "gpt2", "granite"))
    )
    for prompts in (PROMPTS, PREFIXED):
        expected = []
        for prompt in prompts:
            ids = torch.tensor([prompt], device=tiny.DEVICE)
            options = dict(max_new_tokens=14, do_sample=False, eos_token_id=list(STOPS), pad_token_id=0)
            out = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
            expected.append([out[0, len(prompt) :].tolist()] * 2)
        for plan, copies in ((WIDE, True), (WIDE, False), (NARROW, True), (RolloutPlan(5, 4, 30, 250_000), True)):
            assert (
                tokens(
                    tiny.sample(
                        policy.taking(dequantised_weights=copies),
                        requests(prompts),
                        SamplingParams(2, 14, STOPS, 0.0),
                        plan,
                    )
                )
                == expected
            )


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", tiny.falling_back("bloom"), "qwen3_5_text", "lfm2", "gemma4_text"]
)
def test_samples_do_not_depend_on_the_plan_and_match_the_trainer(family):
    policy, params = tiny.policy(tiny.model(family), nf4=True), SamplingParams(5, 20, STOPS, temperature=0.5)
    groups = tiny.sample(policy, requests(PREFIXED), params, WIDE)
    assert same_samples(tokens(tiny.sample(policy, requests(PREFIXED), params, NARROW)), tokens(groups))
    completions = [completion for group in groups for completion in group.completions]
    assert len({tuple(c.tokens) for c in completions}) > 15
    for c in completions:
        assert not set(c.tokens[:-1]) & set(STOPS)
        assert c.truncated == (c.tokens[-1] not in STOPS) and (len(c.tokens) == 20 or not c.truncated)
    scored, _ = policy.logprobs(list(zip(PREFIXED, tokens(groups))), 0.5, UpdatePlan(0, 64, 0))
    assert scored.tolist() == pytest.approx([x for c in completions for x in c.logprobs], abs=2e-4)


def test_a_stop_in_the_last_place_is_not_truncation():
    policy = tiny.policy()

    def first(stops):
        return tiny.sample(policy, requests(PROMPTS[:1]), SamplingParams(1, 4, stops), WIDE)[0].completions[0]

    free = first(())
    stopped = first((free.tokens[-1],))
    assert free.truncated and not stopped.truncated and stopped.tokens == free.tokens


def chi_square_is_plausible(counts, probabilities):
    expected = probabilities * counts.sum()
    common = expected >= 5
    observed, expected = (torch.cat((x[common], x[~common].sum()[None])) for x in (counts.double(), expected))
    statistic, freedom = ((observed - expected).square() / expected.clamp(min=1e-9)).sum(), len(expected) - 1
    return torch.special.gammaincc(torch.tensor(freedom / 2).double(), statistic / 2) > 1e-3


def test_samples_follow_the_models_distribution():
    base = tiny.model(vocab_size=32)
    policy, prompt = tiny.policy(base), [3, 4, 5]
    stock = tiny.stock(base, policy)
    (group,) = tiny.sample(policy, [Request(prompt)], SamplingParams(4000, 2, (), 0.7), RolloutPlan(250, 1, 10, 2**25))
    counts = torch.bincount(torch.tensor([c.tokens[0] * 32 + c.tokens[1] for c in group.completions]), minlength=1024)
    logits = stock(input_ids=torch.tensor([[*prompt, t] for t in range(32)], device=tiny.DEVICE)).logits.detach().cpu()

    def joint(temperature):
        p = (logits.double() / temperature).softmax(-1)
        return (p[0, -2, :, None] * p[:, -1]).flatten()

    assert chi_square_is_plausible(counts, joint(0.7))
    assert not chi_square_is_plausible(counts, joint(0.8))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.6), (5, 0.7), (99, 0.01)])
def test_top_k_and_top_p_match_transformers_and_report_untruncated_logprobs(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(3))
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits.clone()))
    grid = (torch.arange(10_000)[:, None] + 0.5) / 10_000
    chosen, logp = sample_tokens(logits.repeat(10_000, 1), grid, SamplingParams(1, 1, (), 1.0, top_p, top_k))
    torch.testing.assert_close(torch.bincount(chosen[:, 0], minlength=12) / 1e4, kept.softmax(-1)[0], atol=2e-4, rtol=0)
    torch.testing.assert_close(logp[:, 0], logits.log_softmax(-1)[0, chosen[:, 0]])


def test_base_bytes_never_change_and_copies_are_dropped(monkeypatch):
    import bitsandbytes

    # With this flag, bitsandbytes' own module would repack the weights at the first inference.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    for nf4 in (True, False):
        policy = tiny.policy(nf4=nf4, dtype=torch.bfloat16)
        layers = list(policy.adapter.linears.values())
        before = [layer.stored.clone() for layer in layers]
        for _ in range(100):
            tiny.sample(policy, requests(PROMPTS[:1]), SamplingParams(2, 1, ()), WIDE)
        with contextlib.suppress(KeyError), DecodingWeights(policy, torch.empty(0)).in_transformers_modules():
            raise KeyError
        assert all(
            torch.equal(a, b.stored) and b.stand_in is None and b.pair[0].requires_grad for a, b in zip(before, layers)
        )
        assert torch.is_grad_enabled()


def test_the_cache_is_freed_without_waiting_for_the_garbage_collector():
    policy = tiny.policy()
    gc.collect()
    gc.disable()
    try:
        tiny.sample(policy, requests(PROMPTS), SamplingParams(2, 3, ()), WIDE)
        assert not [item for item in gc.get_objects() if type(item) is PagedCache]
    finally:
        gc.enable()


def test_non_finite_logits_suggest_float32():
    policy = tiny.policy()
    policy.head.weight[5] = torch.nan
    with pytest.raises(RunError, match="float32"):
        tiny.sample(policy, requests(PROMPTS), SamplingParams(2, 3, ()), WIDE)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2"])
def test_dequantised_weights_sample_as_the_stored_ones_do(family):
    policy, params = tiny.policy(tiny.model(family)), SamplingParams(6, 12, STOPS)
    copied, stored = (
        tiny.sample(policy, requests(PROMPTS), params, RolloutPlan(18, 3, 100, size)) for size in (2**25, 0)
    )
    assert tokens(copied) == tokens(stored)


@pytest.mark.parametrize("family", ["qwen3", tiny.slow("mistral"), "gemma2"])
def test_tritons_decode_step_samples_as_pytorchs_does(family):
    pytest.importorskip("triton")
    policy, params = tiny.policy(tiny.model(family), nf4=True, backend="torch"), SamplingParams(2, 6, STOPS)
    expected = tiny.sample(policy, requests(PREFIXED[2:]), params, WIDE)
    got = tiny.sample(policy.taking(decode_kernels="triton"), requests(PREFIXED[2:]), params, WIDE)
    assert tokens(got) == tokens(expected)
    assert sampler_logprobs(got) == pytest.approx(sampler_logprobs(expected), abs=1e-4)


def share_of_a_small_adapter(product, layer, x):
    """The slope of what the adapter changes in `product`, against what it should: 1 if nothing is rounded away."""
    (a, b), generator = layer.pair, torch.Generator().manual_seed(2)
    b.data.zero_()
    without = product(x).double()
    # About one optimizer step: far under the last bit of the weights, and of the outputs.
    b.data.copy_(torch.randn(b.shape, generator=generator).sign() * 0.04 * torch.finfo(x.dtype).eps)
    effect = layer.scale * x.double() @ a.double().t() @ b.double().t()
    return (((product(x).double() - without) * effect).sum() / effect.square().sum()).item()


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("nf4", [True, False])
@pytest.mark.parametrize("path", ["with room for copies", "without", "prefill", "trainer"])
def test_at_least_95_percent_of_a_small_adapter_is_kept_in_16_bits(dtype, nf4, path, monkeypatch):
    monkeypatch.setattr("grpo_lite.model.linear.CHUNK_ELEMENTS", 50_000)
    model = tiny.model(hidden_size=256, intermediate_size=2048, num_hidden_layers=1)
    policy = assemble(model, Hardware(tiny.DEVICE, dtype), LoraSpec(), nf4)
    layer = policy.fused.layers[0].gate_up[0]
    x = torch.randn(300 if path == "prefill" else 256, 256, generator=torch.Generator().manual_seed(0)).to(
        tiny.DEVICE, dtype
    )
    weights = DecodingWeights(policy, x.new_empty(2**22 if path == "with room for copies" else 0))

    def sampler(x):
        weights.refresh(0)
        return weights.projections[layer](x)[0]

    assert 0.95 <= share_of_a_small_adapter(layer.rows if path == "trainer" else sampler, layer, x) <= 1.05
    assert bool(weights.copied) == (nf4 and path == "with room for copies")

    def added_after_rounding(x):
        return x @ (layer.base_weight() + layer.scale * (layer.pair[1] @ layer.pair[0]).to(dtype)).t()

    assert share_of_a_small_adapter(added_after_rounding, layer, x) < 0.5


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_an_int8_head_and_weights_in_parts_sample_what_the_trainer_scores(family, monkeypatch):
    policy = tiny.policy(tiny.model(family), nf4=True, int8_head=True).taking(dequantised_weights=False)
    params, split = SamplingParams(3, 12, STOPS), dataclasses.replace(WIDE, split_products=True)
    whole = tiny.sample(policy, requests(PREFIXED), params, WIDE)
    monkeypatch.setattr("grpo_lite.rollout.weights.PART_ELEMENTS", 3000)
    groups = tiny.sample(policy, requests(PREFIXED), params, split)
    assert same_samples(tokens(groups), tokens(whole))
    assert sampler_logprobs(groups) == pytest.approx(trainer_logprobs(policy, groups), abs=2e-4)
