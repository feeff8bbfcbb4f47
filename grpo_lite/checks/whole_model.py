"""The sampler and the trainer against the model's own forward and backward, on a few tokens."""

import dataclasses

import torch
from torch import Tensor

from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.checks.compare import Problem, relative_error
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Batch, Policy
from grpo_lite.planner.estimate import TRIAL_ROWS
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import Request, SamplingParams

TEMPERATURE = 0.8
# Mean log-prob differences up to this are rounding. A wrong mask or position gives 1 or more on real text.
LOGPROB_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
# Relative. Rounding adds up over a deep model's layers; a gradient that lost a branch is off by about 1.
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.4}


def _prompts(probe: Tokens) -> list[Tokens]:
    """Of 24 tokens, these share a page and then part."""
    return [probe, probe[: 5 * len(probe) // 6]]


def logprob_problem(policy: Policy, probe: Tokens, slab_bytes: int, split_products: bool = False) -> Problem:
    """Samples and scores our way. Dense copies stand in for as many layers as `slab_bytes` holds."""
    policy = policy.taking(graphs=False)  # each graph checks itself when it is captured
    requests = [Request(prompt, (at,)) for at, prompt in enumerate(_prompts(probe))]
    plan = RolloutPlan(
        width=TRIAL_ROWS, prompts=2, prefill_tokens=len(probe), slab_bytes=slab_bytes, split_products=split_products
    )
    groups = Sampler(policy).sample(requests, SamplingParams(2, 3, (), TEMPERATURE), plan).groups
    batch = [(group.prompt, [completion.tokens for completion in group.completions]) for group in groups]
    with torch.no_grad():
        scored, _ = policy.logprobs(batch, TEMPERATURE, UpdatePlan(0, 16, 0))
    stock = torch.cat([_stock_logprobs(policy, prompt, completions) for prompt, completions in batch])
    sampled = policy.tensor([x for group in groups for done in group.completions for x in done.logprobs], torch.float32)
    gap = torch.stack([(ours - stock).abs().mean() for ours in (scored, sampled)]).max().item()
    if gap <= LOGPROB_TOLERANCE[policy.hardware.dtype]:
        return None
    return f"log-probs differ from the model's own forward by {gap:.3g}"


@torch.no_grad()
def _stock_logprobs(policy: Policy, prompt: Tokens, completions: list[list[int]]) -> Tensor:
    ids = policy.tensor([[*prompt, *tokens] for tokens in completions])
    logits = policy.stock_model()(input_ids=ids, use_cache=False).logits[:, len(prompt) - 1 : -1].float()
    return (logits / TEMPERATURE).log_softmax(-1).gather(-1, ids[:, len(prompt) :, None]).flatten()


def gradient_problem(policy: Policy, probe: Tokens, plan: UpdatePlan) -> Problem:
    """Ours, with each saving that `plan` makes, against autograd through the stock layers and the full logits."""
    long, short = _prompts(probe)
    batch = [(long, [probe[:4], probe[-2:]]), (short, [probe[2:5]])]
    singly: list[Batch] = [[(prompt, [tokens])] for prompt, completions in batch for tokens in completions]

    def gradient(of: Policy, batches: list[Batch], savings: UpdatePlan) -> Tensor:
        of.adapter.zero_grad()
        with of.adapter.cast_once(of.hardware.dtype):
            for part in batches:
                of.logprobs(part, TEMPERATURE, savings)[0].sum().backward()
        return of.adapter.grad.to("cpu", copy=True)

    layers = len(policy.spec.layers)
    small = UpdatePlan(0, 4, layers // 2, plan.host_activations, mlp_chunk=min(plan.mlp_chunk, 16))
    ours = gradient(policy, [batch] if policy.paths.shared_prompts else singly, small)
    stock = dataclasses.replace(policy.taking(shared_prompts=False, own_layers=False), head=None)
    error = relative_error([ours], [gradient(stock, singly, UpdatePlan(0, 4, layers))])
    if error <= GRADIENT_TOLERANCE[policy.hardware.dtype]:
        return None
    return f"the gradient differs from that of the stock layers by {error:.0%}"
