"""What runs on this machine: each fast path is launched on a small random model and compared with its reference."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable
from typing import Any

import torch
import transformers

from grpo_kernels import triton_problem
from grpo_lite.base.choices import GB, RolloutPlan, UpdatePlan
from grpo_lite.base.errors import InputError, brief
from grpo_lite.base.hardware import Hardware
from grpo_lite.base.nvidia import list_gpus
from grpo_lite.base.version import __version__
from grpo_lite.checks import operations
from grpo_lite.checks.compare import Problem, disagreement, random_tensor, trial_adapter
from grpo_lite.checks.timings import Timings, time_paths
from grpo_lite.checks.whole_model import gradient_problem, logprob_problem
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.head import Head
from grpo_lite.model.linear import AdaptedLinear, quantize
from grpo_lite.model.policy import Policy, assemble
from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import Attention
from grpo_lite.rollout.cache import cache_bytes_for
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import Request, SamplingParams
from grpo_lite.sandbox.choice import sandbox_name

PACKAGES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "datasets")
PROBE = list(range(10, 95))
ATTENTIONS = Attention(12, 2, 128, 128, 128**-0.5), Attention(8, 4, 256, 256, 256**-0.5, softcap=5.0, window=100)
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}


def diagnose(hardware: Hardware, gpu_problem: str | None = None) -> dict[str, Any]:
    """Runs every check. `gpu_problem` says why torch cannot use a GPU that this machine has."""
    nf4 = importlib.util.find_spec("bitsandbytes") is not None
    checks = []
    for name, (unavailable, trial) in _trials(hardware, nf4, gpu_problem).items():
        try:
            problem = unavailable or trial()
        except Exception as error:
            problem = brief(error)
        status = "skipped" if unavailable else "failed" if problem else "ok"
        checks.append({"name": name, "status": status, "detail": problem})
    ok = all(check["status"] != "failed" for check in checks)
    timed_model, timings = _timings(hardware, nf4) if ok else (None, {})
    versions = {"grpo-lite": __version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in PACKAGES}
    found = {"ok": ok, "machine": _machine(hardware) | {"sandbox": _sandbox()}, "versions": versions, "checks": checks}
    return found | {"timed_model": timed_model, "timings": timings}


def _trials(
    hardware: Hardware, nf4: bool, gpu_problem: str | None
) -> dict[str, tuple[str | None, Callable[[], Problem]]]:
    """Returns each check by name, with the reason if it cannot run here."""
    no_triton = triton_problem(hardware.device)

    def on_model(check: Callable[..., Problem], *args: Any) -> Callable[[], Problem]:
        def trial() -> Problem:
            policy = _small_policy(hardware, nf4)
            with trial_adapter(policy.adapter):
                return check(policy, *args)

        return trial

    def on_attentions(check: Callable[[Hardware, Attention], Problem]) -> Problem:
        return next(filter(None, (check(hardware, attention) for attention in ATTENTIONS)), None)

    return {
        "torch can use the NVIDIA GPU, if there is one": (None, lambda: gpu_problem),
        "Triton kernels against PyTorch": (no_triton, lambda: _loss_kernels(hardware)),
        "Triton decode attention against PyTorch": (
            no_triton,
            lambda: on_attentions(operations.decode_attention_problem),
        ),
        "Triton RoPE, norm, activation and int8 head against PyTorch": (
            no_triton,
            on_model(operations.layer_kernel_problem),
        ),
        "NF4 product against dense weights": (
            None if nf4 else "bitsandbytes is not installed",
            lambda: _nf4(hardware) or on_model(operations.decoding_weights_problem, 0)(),
        ),
        "LoRA layer and its gradients against autograd": (None, on_model(operations.lora_problem)),
        "fused attention against tiled": (None, lambda: on_attentions(operations.fused_attention_problem)),
        "shared-prompt log-probs against the stock forward": (None, on_model(logprob_problem, PROBE, GB // 256)),
        "shared-prompt gradient against transformers' modules": (
            None,
            on_model(gradient_problem, PROBE, UpdatePlan(0, 4, 1, True)),
        ),
        "the same with MLPs in chunks": (
            None,
            on_model(gradient_problem, PROBE, UpdatePlan(0, 4, 2, True, mlp_chunk=16)),
        ),
        "dequantised weights against the trainer": (None, on_model(operations.decoding_weights_problem, GB // 256)),
        "a cache that runs dry against the trainer": (None, on_model(_rollouts, False)),
        "CUDA graphs against the eager step": (
            None if hardware.graphs else "they need a CUDA device, and runtime.cuda_graphs",
            on_model(_rollouts, True),
        ),
        "fused AdamW against the plain one": (None, lambda: operations.optimizer_problem(hardware)),
    }


def _version(package: str) -> str:
    for name in (package, f"{package}-windows"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name) + ("" if name == package else f" ({name})")
    return "not installed"


def _sandbox() -> str:
    try:
        return sandbox_name()
    except InputError as error:  # only `unit_tests` and the tool `python` need one
        return f"none. {error}"


def _machine(hardware: Hardware) -> dict[str, Any]:
    machine = {
        "system": platform.platform(),
        "device": hardware.name,
        "dtype": str(hardware.dtype).removeprefix("torch."),
    }
    machine |= {
        "free memory": f"{hardware.free_bytes() / GB:.1f} GB",
        "cuda": torch.version.cuda or "not in this torch build",
    }
    if hardware.cuda:
        machine["capability"] = ".".join(map(str, torch.cuda.get_device_capability(hardware.device)))
        machine["context"] = f"{hardware.context / GB:.2f} GB"
    if gpus := list_gpus():
        machine["driver"] = gpus[0].driver
    return machine


def _small_policy(hardware: Hardware, nf4: bool) -> Policy:
    config = transformers.Qwen3Config(
        vocab_size=512, num_hidden_layers=2, initializer_range=0.1, attention_bias=True, **SMALL
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.Qwen3ForCausalLM(config)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:  # left at 1 and 0, norms and biases could be ignored unnoticed
                parameter.data.normal_(mean=float("norm" in name), std=0.3)
    return assemble(model, hardware, LoraSpec(8, 16), nf4, host_embeddings=True, int8_head=True)


def _loss_kernels(hardware: Hardware) -> Problem:
    weight, bias = random_tensor(hardware, 9001, 64), random_tensor(hardware, 9001)
    heads = Head(weight), Head(weight, bias, 0.5, 10.0)
    return next(filter(None, (operations.loss_kernel_problem(hardware, head) for head in heads)), None)


def _nf4(hardware: Hardware) -> Problem:
    weight = random_tensor(hardware, 384, 256)
    layer = AdaptedLinear(*quantize(weight), None, hardware.dtype)
    if (layer.base_weight() - weight).float().norm() > 0.12 * weight.float().norm():
        return "quantised weights are far from the original ones"
    return None


def _rollouts(policy: Policy, graphs: bool) -> Problem:
    """Samples twice in a KV cache so small that sequences are preempted. The adapter changes in between."""
    policy = policy.taking(graphs=graphs)
    sampler, requests = Sampler(policy), [Request(PROBE), Request([*PROBE[:70], 7, 8])]
    cache_bytes = cache_bytes_for(policy.spec, policy.hardware.dtype.itemsize, [len(PROBE), 500])
    for keep in (False, True, True) if graphs else (False,):  # captured and checked, captured again, kept
        policy.adapter.weights.mul_(0.8)
        rollout = sampler.sample(requests, SamplingParams(3, 110, ()), RolloutPlan(6, 2, 64, cache_bytes, keep))
        if sampler.graph_checks.failed:
            return "capture fell back to the eager step; the warning above says why"
        completions = [completion for group in rollout.groups for completion in group.completions]
        batch = [(group.prompt, [completion.tokens for completion in group.completions]) for group in rollout.groups]
        with torch.no_grad():
            scored, _ = policy.logprobs(batch, 1.0, UpdatePlan(0, 64, 0))
        sampled = policy.tensor([x for completion in completions for x in completion.logprobs], torch.float32)
        if problem := disagreement([sampled], [scored], policy.hardware.dtype):
            return problem
    return None


def _timings(hardware: Hardware, nf4: bool) -> tuple[str, Timings]:
    if hardware.cuda:
        name = "4 random layers of Qwen2.5-1.5B's size"
        config = shape_config("Qwen2.5-1.5B", num_hidden_layers=4, vocab_size=32_000)
        policy = assemble(skeleton(config), hardware, LoraSpec(), nf4)
    else:  # Triton's interpreter would time nothing of use
        name, policy = "a tiny random model", _small_policy(dataclasses.replace(hardware, backend="torch"), nf4)
    itemsize = hardware.dtype.itemsize
    cache_bytes = cache_bytes_for(policy.spec, itemsize, [256] * 36) + itemsize * sum(policy.spec.linear_sizes)
    return name, time_paths(policy, SamplingParams(8, 256, ()), RolloutPlan(32, 4, 256, cache_bytes), 256)
