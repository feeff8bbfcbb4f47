"""The sampler and the trainer against the model's own forward and backward, on a few tokens.

How far rounding moves a 16-bit model depends on its weights: Qwen2.5's attention scores run into the thousands. So
where we do not agree closely with the stock model, both are compared with the same model in fp32, and our error is
judged against the stock model's own.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.checks.compare import Problem, relative_error
from grpo_lite.checks.float32 import in_float32
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Batch, Policy
from grpo_lite.planner.estimate import TRIAL_ROWS
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import Request, SamplingParams

TEMPERATURE = 0.8
TOKENS = 6  # of each sampled completion
# Differences up to these pass on any model. The first is a mean over tokens, the second is relative.
LOGPROB_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.08}
ERROR_RATIO = 3  # of our error to the stock model's. Both come from few tokens, so even equal code can differ by 2.
TRIES = 3  # texts that a 16-bit check must fail on


def _prompts(probe: Tokens) -> list[Tokens]:
    """Returns two prompts that share a page of the KV cache and then differ."""
    return [probe, probe[: 5 * len(probe) // 6]]


def logprob_problem(policy: Policy, probe: Tokens, cache_bytes: int, split_products: bool = False) -> Problem:
    """Samples and scores our way. Dequantised weights stand in for as many layers as `cache_bytes` holds."""
    return _lasting_problem(policy, probe, lambda text: _compare_logprobs(policy, text, cache_bytes, split_products))


def gradient_problem(policy: Policy, probe: Tokens, plan: UpdatePlan) -> Problem:
    """Checks our gradient, with each saving in `plan`, against autograd through transformers' modules."""
    return _lasting_problem(policy, probe, lambda text: _compare_gradients(policy, text, plan))


def _lasting_problem(policy: Policy, probe: Tokens, check: Callable[[Tokens], Problem]) -> Problem:
    """Runs a check on a few texts, and reports a problem only if it shows on all.

    Where two extreme attention scores nearly tie, one rounding decides a whole token. A bug shows on any text.
    """
    problem = None
    for shift in range(1 if policy.hardware.dtype == torch.float32 else TRIES):
        if not (problem := check([*probe[shift:], *probe[:shift]])):
            break
    return problem


def _compare_logprobs(policy: Policy, probe: Tokens, cache_bytes: int, split_products: bool) -> Problem:
    policy = policy.taking(graphs=False)  # each graph checks itself when it is captured
    requests = [Request(prompt, (at,)) for at, prompt in enumerate(_prompts(probe))]
    plan = RolloutPlan(
        width=TRIAL_ROWS, prompts=2, prefill_tokens=len(probe), cache_bytes=cache_bytes, split_products=split_products
    )
    groups = Sampler(policy).sample(requests, SamplingParams(2, TOKENS, (), TEMPERATURE), plan).groups
    batch = [(group.prompt, [completion.tokens for completion in group.completions]) for group in groups]
    with torch.no_grad():
        scored, _ = policy.logprobs(batch, TEMPERATURE, UpdatePlan(0, 16, 0))
    sampled = policy.tensor([x for group in groups for done in group.completions for x in done.logprobs], torch.float32)

    def gap(got: list[Tensor], expected: Tensor) -> float:
        return torch.stack([(values - expected).abs().mean() for values in got]).max().item()

    stock, dtype = _stock_logprobs(policy, batch), policy.hardware.dtype
    error = gap([scored, sampled], stock)
    if error <= LOGPROB_TOLERANCE[dtype]:
        return None
    if dtype == torch.float32:
        return f"log-probs differ from the model's own forward by {error:.3g}"
    with in_float32(policy) as wide:
        exact = _stock_logprobs(wide, batch)
    error, stock_error = gap([scored, sampled], exact), gap([stock], exact)
    if _is_rounding(error, stock_error, LOGPROB_TOLERANCE[dtype]):
        return None
    return f"log-probs are {error:.3g} from their fp32 values, against {stock_error:.3g} for the model's own forward"


def _is_rounding(error: float, stock_error: float, tolerance: float) -> bool:
    """Whether our error is near that of transformers' model. A model that overflows excuses nothing."""
    return error <= tolerance + (ERROR_RATIO * stock_error if math.isfinite(stock_error) else 0)


@torch.no_grad()
def _stock_logprobs(policy: Policy, batch: Batch) -> Tensor:
    found = []
    for prompt, completions in batch:
        for tokens in completions:
            ids = policy.tensor([[*prompt, *tokens]])
            logits = policy.stock_model()(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
            found.append((logits / TEMPERATURE).log_softmax(-1).gather(-1, ids[0, len(prompt) :, None])[:, 0])
    return torch.cat(found)


def _compare_gradients(policy: Policy, probe: Tokens, plan: UpdatePlan) -> Problem:
    long, short = _prompts(probe)
    batch = [(long, [probe[:4], probe[-2:]]), (short, [probe[2:5]])]
    singly: list[Batch] = [[(prompt, [tokens])] for prompt, completions in batch for tokens in completions]

    def gradient(of: Policy, batches: list[Batch], savings: UpdatePlan) -> Tensor:
        of.adapter.zero_grad()
        with of.adapter.cast_once(of.hardware.dtype):
            for part in batches:
                of.logprobs(part, TEMPERATURE, savings)[0].sum().backward()
        return of.adapter.grad.to("cpu", copy=True)

    layers, dtype = len(policy.spec.layers), policy.hardware.dtype
    small = UpdatePlan(0, 4, layers // 2, plan.host_activations, mlp_chunk=min(plan.mlp_chunk, 16))

    def our_gradient(of: Policy, savings: UpdatePlan) -> Tensor:
        return gradient(of, [batch] if of.paths.shared_prompts else singly, savings)

    def stock_gradient(of: Policy) -> Tensor:
        plain = dataclasses.replace(of.taking(shared_prompts=False, fused_decoder=False), head=None)
        return gradient(plain, singly, UpdatePlan(0, 4, layers))

    ours, stock = our_gradient(policy, small), stock_gradient(policy)
    error = relative_error([ours], [stock])
    if error <= GRADIENT_TOLERANCE[dtype]:
        return None
    if dtype == torch.float32:
        return f"the gradient differs from that of transformers' modules by {error:.0%}"
    with in_float32(policy) as wide:
        exact = stock_gradient(wide)
        error, stock_error = relative_error([ours], [exact]), relative_error([stock], [exact])
        del ours, stock
        if not _is_rounding(error, stock_error, GRADIENT_TOLERANCE[dtype]):
            return (
                f"the gradient is {error:.0%} from its fp32 value, against {stock_error:.0%} for transformers' modules"
            )
        # A bug could hide in a large rounding error. In fp32 it cannot.
        error = relative_error([our_gradient(wide, dataclasses.replace(small, checkpointed_layers=layers))], [exact])
    if error <= GRADIENT_TOLERANCE[dtype]:
        return None
    return f"even in fp32, the gradient differs from that of transformers' modules by {error:.0%}"
