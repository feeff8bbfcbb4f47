"""Checking each fast path that a run will take against the plain one, on this model and device."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.errors import RunError
from grpo_lite.base.fallbacks import fall_back
from grpo_lite.checks import operations
from grpo_lite.checks.compare import Problem, attempt, trial_adapter
from grpo_lite.checks.whole_model import gradient_problem, logprob_problem
from grpo_lite.model.families import stock_layers_in_pytorch
from grpo_lite.model.head import find_head
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Policy
from grpo_lite.rollout.cache import trial_cache_bytes

# What each path falls back to, and how that is said.
FALLBACKS: dict[str, tuple[Any, str]] = {
    "dequantised_weights": (False, "Decoding without dequantised weights"),
    "decode_kernels": ("torch", "Decoding with the PyTorch kernels instead of the fused ones"),
    "loss_kernels": ("torch", "Using the PyTorch kernels for the loss instead of Triton's"),
    "delta_kernels": ("torch", "Using the PyTorch kernels for the delta rule instead of flash-linear-attention's"),
    "fused_attention": (False, "Using tiled attention instead of the fused kernel"),
    "fused_decoder": (False, "Using transformers' modules instead of ours"),
    "fused_optimizer": (False, "Using the plain AdamW instead of the fused one"),
}


@torch.enable_grad()
def verify(policy: Policy, probe: Tokens, longest: int, rollout: RolloutPlan, update: UpdatePlan | None) -> Policy:
    """Returns the policy on the fast paths that pass their checks. Each of the others falls back, with its reason.

    `probe` is some real text, and `rollout` the plan whose KV cache and products the trial may use. Without an
    `update`, nothing is going to be trained, and the backward pass is left out.
    """
    with contextlib.ExitStack() as stack:
        if policy.spec.recurrences:
            stack.callback(stock_layers_in_pytorch(policy.model))
        policy = _verify(policy, probe, longest, rollout, update)
        if not policy.paths.shared_prompts:  # the unbatched fallback goes on as it was checked
            stack.pop_all()
        return policy


def _verify(policy: Policy, probe: Tokens, longest: int, rollout: RolloutPlan, update: UpdatePlan | None) -> Policy:
    head = find_head(policy.stock_model(), policy.tensor([probe[:2]]))
    if head is None:
        fall_back("This model's head cannot be run in chunks: using its full logits, which takes more memory.")
    policy = dataclasses.replace(policy.taking(chunked_head=head is not None), head=head)
    if reason := policy.spec.why_not_shared(longest) if head else "its head is not a plain projection":
        policy = _unbatched(policy, reason)
    itemsize = policy.hardware.dtype.itemsize
    trial = dataclasses.replace(rollout, cache_bytes=min(rollout.cache_bytes, trial_cache_bytes(policy.spec, itemsize)))
    with trial_adapter(policy.adapter):
        policy = _check_operations(policy, trial, training=update is not None)
        return _check_whole_model(policy, probe, trial, update)


def _is_on(policy: Policy, path: str) -> bool:
    return getattr(policy.paths, path) != FALLBACKS[path][0]


def _without(policy: Policy, path: str) -> Policy:
    return policy.taking(**{path: FALLBACKS[path][0]})


def _fall_back_from(policy: Policy, path: str, problem: str) -> Policy:
    fall_back(f"{FALLBACKS[path][1]}, which may be slower: {problem}")
    return _without(policy, path)


def _unbatched(policy: Policy, reason: str) -> Policy:
    fall_back(
        f"{policy.spec.family} trains through the unbatched fallback, one sequence at a time, which is slower: {reason}"
    )
    return policy.taking(shared_prompts=False, fused_decoder=False, graphs=False)


def _check_operations(policy: Policy, trial: RolloutPlan, training: bool) -> Policy:
    hardware = policy.hardware

    def check(path: str, function: Callable[..., Problem], cases: Iterable[tuple[Any, ...]]) -> None:
        nonlocal policy
        for args in cases:
            if _is_on(policy, path) and (problem := attempt(function, *args)):
                policy = _fall_back_from(policy, path, problem)

    if policy.paths.shared_prompts:
        attentions = [
            (hardware, attention)
            for attention in {dataclasses.replace(x, shares=None): None for x in policy.spec.attentions}
        ]
        check("fused_attention", operations.fused_attention_problem, attentions)
        check("decode_kernels", operations.decode_attention_problem, attentions)
        rules = [(hardware, mixer) for mixer in set(policy.spec.recurrences) if mixer.heads]
        check("delta_kernels", operations.delta_rule_problem, rules)
        check("decode_kernels", operations.delta_step_problem, rules)
    check("decode_kernels", operations.layer_kernel_problem, [(policy,)])
    if policy.head:
        check("loss_kernels", operations.loss_kernel_problem, [(hardware, policy.head)])
    if training:
        check("fused_optimizer", operations.optimizer_problem, [(hardware,)])
        if problem := attempt(operations.lora_problem, policy):
            raise RunError(_hopeless("the LoRA layer", problem))
    if problem := attempt(operations.decoding_weights_problem, policy, 0, trial.split_products):
        raise RunError(_hopeless("the product with its stored weights", problem))
    check(
        "dequantised_weights", operations.decoding_weights_problem, [(policy, trial.cache_bytes, trial.split_products)]
    )
    return policy


def _check_whole_model(policy: Policy, probe: Tokens, trial: RolloutPlan, update: UpdatePlan | None) -> Policy:
    def problem_of(candidate: Policy) -> Problem:
        problem = attempt(logprob_problem, candidate, probe, trial.cache_bytes, trial.split_products)
        if update and not problem:
            problem = attempt(gradient_problem, candidate, probe, update)
        return problem

    if not (problem := problem_of(policy)):
        return policy
    # transformers' recurrent modules cannot fork, so without our own there is only the unbatched fallback.
    for path in (
        "dequantised_weights",
        "decode_kernels",
        "delta_kernels" if policy.spec.recurrences else "fused_decoder",
    ):
        if _is_on(policy, path) and not problem_of(_without(policy, path)):
            return _fall_back_from(policy, path, problem)
    if policy.paths.shared_prompts:
        return _check_whole_model(_unbatched(policy, problem), probe, trial, update)
    raise RunError(_hopeless("the unbatched fallback", problem))


def _hopeless(what: str, problem: str) -> str:
    return (
        f"This model cannot run here, because {what} did not pass its check: {problem}. "
        "Try runtime.dtype=float32, and add the output of `grpo-lite doctor` to a bug report."
    )
