"""Kernel launches on a GPU's path, counted on the meta device; it needs no GPU.

python -m benchmarks.launches

Every operator that is not a view or an allocation counts as one launch, and so does every Triton kernel. Two count
as they run on a GPU and not as they do here: an RMS norm is one launch each way, and bitsandbytes' 4-bit product
is four above 512 rows, where it dequantises.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.count import fake_tensors, update_pass, worst_samples
from benchmarks.memory import row_plan
from grpo_lite.base.choices import GB, RolloutPlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import Policy, assemble
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective
from grpo_lite.rollout.batch import Batch, Shape
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.graphs import GraphChecks
from grpo_lite.rollout.trajectory import SamplingParams

GPU = Hardware(torch.device("meta"), torch.bfloat16, "triton")
NO_KERNEL = {
    "empty",
    "new_empty",
    "empty_like",
    "empty_strided",
    "_unsafe_view",
    "lift_fresh",
    "device",
    "promote_types",
}


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_name: Counter[str] = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and name not in NO_KERNEL:
            self.by_name[name] += 4 if name == "gemm_4bit" and len(args[0]) > 512 else 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    from triton.runtime.jit import KernelInterface

    with Launches() as launches:

        def launcher(kernel, grid):
            return lambda *_, **__: launches.by_name.update([f"triton {kernel.fn.__module__}.{kernel.fn.__name__}"])

        with (
            mock.patch.object(KernelInterface, "__getitem__", launcher),
            mock.patch("grpo_kernels.backend.triton_problem", lambda _: None),
            mock.patch("grpo_kernels.norm.rms_norm", lambda x, shape, weight, epsilon: x * weight),
        ):
            yield launches.by_name


@torch.no_grad()
def decode_step(policy: Policy, rows: int = 32) -> Counter[str]:
    decoder = Decoder(policy, SamplingParams(8, 1024, ()), RolloutPlan(rows, 4, 256, 64 * GB), GraphChecks())
    decoder.begin(100)
    batch = Batch(Shape(rows, 4, 8, 16, 64), policy.hardware.device, decoder.cache.layout)
    with counting() as launches:
        decoder.step(batch)
    return launches


def main() -> None:
    model = skeleton(shape_config("1.5B"))
    with fake_tensors():
        policy = assemble(model, GPU, LoraSpec(), nf4=True)
        print("Qwen2.5-1.5B, decode step of 32 rows, dequantised weights:", decode_step(policy).total())
        print("The same from NF4:", decode_step(policy.taking(dequantised_weights=False)).total())
        for prompt_tokens, new_tokens in ((320, 512), (256, 1024)):
            plan = row_plan("1.5B", new_tokens, 5, prompt_tokens=prompt_tokens).choices.update
            with counting() as launches:
                update_pass(policy, worst_samples(4, 8, prompt_tokens, new_tokens), Objective(), 1.0, plan)
            print(f"Update in 5 GB, 4 prompts of {prompt_tokens} x 8 completions of {new_tokens}: {launches.total():,}")
            print(f"  {plan}\n  {launches.most_common(12)}")


if __name__ == "__main__":
    main()
