"""What the paged cache buys where memory binds. It needs no GPU and no download.

python -m benchmarks.cache

First, decode steps for Qwen3-4B in 5 GB, counted: the real planner and scheduler, with scripted lengths.
Then the time of a real rollout on a small random model, with a cap that is never reached and with 20 times that cap.
"""

import random
import statistics
from typing import Any

import torch
import transformers

from benchmarks.count import STOP, ScriptedDecoder, fake_tensors, worst_requests
from benchmarks.timing import local_hardware, seconds
from grpo_lite.base.choices import GB, RolloutPlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import read_spec
from grpo_lite.planner.estimate import Workload
from grpo_lite.planner.search import make_plan
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import SamplingParams

SPREAD = 0.49  # of the logarithm of a length, as in GSM8K's worked solutions
SMALL = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=8, num_attention_heads=4, vocab_size=4000)


def gsm8k_like_lengths(seed: int, count: int = 32, mean: int = 300) -> list[int]:
    rng = random.Random(seed)
    lengths = [rng.lognormvariate(0, SPREAD) for _ in range(count)]
    return [min(1024, round(length * mean / statistics.fmean(lengths))) for length in lengths]


def decode_steps(all_lengths: list[list[int]]) -> list[tuple[int, int]]:
    """Steps and recomputed tokens, for each list of 32 lengths."""
    config = shape_config("Qwen3-4B")
    plan = make_plan(Workload(read_spec(skeleton(config)), LoraSpec(), 2, True, 4, 8, 256, 1024), 5 * GB)
    assert plan.fits
    return count_steps(config, plan.choices.rollout, 8, 256, all_lengths)


def count_steps(
    config: Any, plan: RolloutPlan, group_size: int, prompt_tokens: int, all_lengths: list[list[int]]
) -> list[tuple[int, int]]:
    model, params, results = skeleton(config), SamplingParams(group_size, 1024, (STOP,)), []
    with fake_tensors(), torch.no_grad():
        policy = assemble(model, Hardware(torch.device("meta"), torch.bfloat16, graphs=True), LoraSpec(), nf4=False)
        for lengths in all_lengths:
            decoder = ScriptedDecoder(policy, params, plan, lengths)
            scheduler = decoder.run(worst_requests(len(lengths) // group_size, prompt_tokens))
            results.append((scheduler.decode_steps, scheduler.recomputed_tokens))
    return results


def time_with_caps(budget: float, caps: tuple[int, ...] = (256, 5120)) -> None:
    hardware, model = local_hardware(), skeleton(transformers.LlamaConfig(**SMALL, max_position_embeddings=8192))
    torch.manual_seed(0)
    policy, times = assemble(model, hardware, LoraSpec(), nf4=True), []
    for cap in caps:
        work = Workload(policy.spec, LoraSpec(), hardware.dtype.itemsize, True, 4, 8, 64, cap, hardware.cuda)
        plan = make_plan(work, int(budget * GB))
        job = worst_requests(4, 64), SamplingParams(8, cap, tuple(range(0, 4000, 50))), plan.choices.rollout
        sampler = Sampler(policy)
        lengths = [done.length for group in sampler.sample(*job).groups for done in group.completions]
        assert plan.fits and max(lengths) < min(caps)
        times.append(seconds(hardware, lambda sampler=sampler, job=job: sampler.sample(*job)))
        held = work.cache_tokens(plan.choices.rollout)
        print(
            f"cap {cap}: {times[-1]:.2f} s for {sum(lengths)} tokens; the cache holds {held / cap:.1f} rows at the cap"
        )
    print(f"Ratio on {hardware.name}, in {budget} GB: {times[1] / times[0]:.2f}")


def main() -> None:
    all_lengths = [gsm8k_like_lengths(seed) for seed in range(5)] + [[1024] * 32]
    for lengths, (steps, recomputed) in zip(all_lengths, decode_steps(all_lengths)):
        print(f"{sum(lengths)} tokens, the longest {max(lengths)}: {steps} steps, {recomputed} tokens recomputed")
    time_with_caps(1.0)


if __name__ == "__main__":
    main()
