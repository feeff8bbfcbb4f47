"""The memory table: plans against a count of live tensors and a replay through a model of torch's allocator.

python -m benchmarks.memory             # the rows of docs/memory.md; needs no GPU
python -m benchmarks.memory --recipes   # every built-in recipe, on the smallest GPU that it fits (or --every-gpu)
python -m benchmarks.memory --real      # the count against a real, shortened step of SmolLM2-1.7B on the CPU
"""

import argparse
from typing import Any

import psutil
import torch

from benchmarks.allocator import OutOfSegments
from benchmarks.count import count_step
from benchmarks.replay import replay
from grpo_lite.base.choices import GB
from grpo_lite.base.hardware import Hardware
from grpo_lite.doctor.benchmark import Phases, worst_step
from grpo_lite.doctor.shapes import config_like, shape_config
from grpo_lite.engine.startup import start_engine
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.files import read_model
from grpo_lite.model.source import load_config, skeleton
from grpo_lite.model.spec import read_spec
from grpo_lite.planner.estimate import Workload
from grpo_lite.planner.for_recipe import default_budget, plan_recipe
from grpo_lite.planner.plan import Plan
from grpo_lite.planner.search import make_plan
from grpo_lite.recipe import builtin_recipes, load_recipe
from grpo_lite.rollout.trajectory import SamplingParams

FREE = 3.2, 5, 6.9, 10.8  # GB, on GPUs of 4, 6, 8 and 12
# Shape, new tokens, free GB, rank, int8 head.
ROWS = [
    ("Qwen2.5-1.5B", 1024, 3.2, 16, False),
    ("Qwen3-1.7B", 1024, 3.2, 16, True),
    ("Qwen2.5-1.5B", 32_000, 4, 16, False),
    ("Qwen2.5-3B", 1024, 5, 16, False),
    ("Qwen3-4B", 1024, 5, 16, True),
    ("Qwen2.5-7B", 1024, 5, 8, True),
    ("Qwen2.5-7B", 1024, 6.9, 16, False),
    ("Qwen3-8B", 1024, 6.9, 16, True),
    ("Qwen3-8B", 1024, 10.8, 16, False),
    ("Qwen3.5-4B", 1024, 5, 16, False),
    ("gemma-4-E2B", 1024, 4, 16, False),
    ("gemma-3-1b", 1024, 3.2, 16, False),
    ("LFM2.5-1.2B", 1024, 3.2, 16, False),
]


def row_plan(
    shape: str, new_tokens: int, budget: float, rank: int = 16, int8_head: bool = False, prompt_tokens: int = 256
) -> Plan:
    """For a GPU: NF4 and bf16, a reference pass, 4 prompts x 8 completions."""
    spec, sizes = read_spec(skeleton(shape_config(shape))), (4, 8, prompt_tokens, new_tokens)
    return make_plan(
        Workload(spec, LoraSpec(rank), 2, True, *sizes, eval_rows=200, int8_head=int8_head), int(budget * GB)
    )


def by_default(plan: Plan) -> Plan:
    """Returns the plan that a user gets with no `runtime.memory`, on a GPU that has this plan's budget free."""
    return make_plan(plan.work, default_budget(plan.work, plan.budget, plan.context))


def replayed(config: Any, plan: Plan) -> str:
    """Table cells: counted and planned tensors, the segments needed and their cap, host memory and cache tokens."""
    try:
        found = replay(config, plan)
    except OutOfSegments as error:
        return f"OUT OF MEMORY: {error}"
    over = [phase for phase, peak in found.tensors.items() if peak > plan.tensors(phase)]
    cells = [f"{size / GB:.2f}" for size in (max(found.tensors.values()), plan.tensors(), found.segments, found.cap)]
    cells += [f"{plan.host_bytes / GB:.1f}", f"{plan.work.cache_tokens(plan.choices.rollout):,}"]
    return " | ".join(cells) + "".join(
        f" | {x} IS OVER ITS PLAN by {(found.tensors[x] - plan.tensors(x)) / GB:.3f}" for x in over
    )


def table() -> None:
    print(
        "| Free VRAM | Shape | New tokens | Head, rank | Peak allocated (traced) | Predicted "
        "| Peak reserved (simulated) | Limit | CPU RAM | KV cache tokens |"
    )
    for shape, new_tokens, budget, rank, int8_head in ROWS:
        plan = by_default(row_plan(shape, new_tokens, budget, rank, int8_head))
        cells = replayed(shape_config(shape), plan) if plan.fits else f"NEEDS {plan.peak / GB:.2f}"
        print(
            f"| {budget} | {shape} | {new_tokens:,} | {'int8' if int8_head else 'dense'}, {rank} | {cells} |",
            flush=True,
        )


def recipe_plan(name: str, budget: float) -> tuple[Any, Plan]:
    """On the shape of the recipe's model, so that nothing is downloaded."""
    recipe = load_recipe(name, [f"runtime.memory={budget}GB"])
    config = config_like(recipe.model.name)
    return config, plan_recipe(recipe, config, Hardware(torch.device("cuda"), torch.bfloat16))


def recipes(every_gpu: bool) -> None:
    for name in builtin_recipes():
        plans = {budget: recipe_plan(name, budget) for budget in FREE}
        fitting = [budget for budget, (_, plan) in plans.items() if plan.fits]
        for budget in fitting if every_gpu else fitting[:1]:
            config, plan = plans[budget]
            print(f"| {name} | {budget} | {replayed(config, by_default(plan))} |", flush=True)


def real_step(name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    """In fp32, since few CPUs have fast 16-bit products. Resident memory is taken over what the idle process holds."""
    config, hardware = load_config(name), Hardware(torch.device("cpu"), torch.float32)
    plan = make_plan(Workload(read_spec(skeleton(config)), LoraSpec(), 4, True, 1, 4, 64, 8, gpu=False), 3 * GB)
    counted = count_step(config, plan, hardware)
    hardware.release(collect=True)
    idle = psutil.Process().memory_info().rss
    engine, _ = start_engine(read_model(name, None), hardware, plan, list(range(5, 29)), SamplingParams(4, 8, ()))
    hardware.release(collect=True)
    phases = Phases(hardware)
    phases.end("resident")
    worst_step(engine, plan, phases)
    phases.close()
    print(plan.choices, f"idle process {idle / GB:.2f} GB")
    for row in phases.rows:
        print(
            f"{row['phase']}: counted {counted[row['phase']] / GB:.3f} GB, measured "
            f"{row['measured_gb'] - idle / GB:.3f} GB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--recipes", action="store_true")
    parser.add_argument("--every-gpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.real:
        real_step()
    elif arguments.recipes:
        recipes(arguments.every_gpu)
    else:
        table()
