"""A `card-*` recipe in the VRAM that it is for: its worst-case memory, its sampler-trainer gap and its gradient."""

import contextlib
import dataclasses
import random
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.setting import Setting, free_gb
from benchmarks.gpu.stock import stock_gradient
from grpo_lite import Recipe, load_recipe
from grpo_lite.base.choices import GB
from grpo_lite.base.hardware import CONTEXT_GROWTH, Hardware, pick_hardware, release_gpus
from grpo_lite.checks.compare import relative_error, trial_adapter
from grpo_lite.checks.timings import Timings
from grpo_lite.doctor.benchmark import Phases, worst_requests, worst_step
from grpo_lite.engine.engine import Engine
from grpo_lite.engine.load import load_engine
from grpo_lite.engine.training_sample import Sample
from grpo_lite.model.source import load_config
from grpo_lite.objective import Objective
from grpo_lite.planner.advice import require_fit
from grpo_lite.planner.for_recipe import default_budget, plan_recipe
from grpo_lite.planner.plan import WORKSPACES, Plan
from grpo_lite.planner.search import make_plan
from grpo_lite.rollout.trajectory import SamplingParams, Trajectory
from grpo_lite.task.load import read_model_files

# The mean log-prob difference between sampler and trainer, and the gradient's relative distance from PEFT's.
GAP_LIMIT = {torch.bfloat16: 0.1, torch.float16: 0.02}
GRADIENT_LIMIT = {torch.bfloat16: 0.15, torch.float16: 0.03}
ROUNDING_GB = 0.002


def in_float16(setting: Setting) -> None:
    recipe_in_budget(setting, "card-4gb", dtype="float16")


def without_tensor_cores(setting: Setting) -> None:
    """As on an RTX 20 or a T4. This recipe has the int8 head, whose kernel differs there, as attention's does."""
    with contextlib.ExitStack() as stack:
        asked = {
            name: stack.enter_context(mock.patch(f"grpo_kernels.{name}.has_tensor_cores", return_value=False))
            for name in ("int8", "int8_triton", "paged_attention_triton")
        }
        recipe_in_budget(setting, "card-6gb", dtype="float16")
    if "skipped" not in setting.results.read() and not all(question.called for question in asked.values()):
        setting.results.add_problem("The kernels without tensor cores did not all run.")


def without_dequantised_weights(setting: Setting) -> None:
    """The timings that are given say that decoding from NF4 is the faster way."""
    recipe_in_budget(setting, "card-4gb", timings={"dequantised_weights": (1.0, 0.0)})
    if setting.results.read().get("paths", {}).get("dequantised_weights"):
        setting.results.add_problem("It decoded from dequantised weights.")


def recipe_in_budget(setting: Setting, name: str, dtype: str | None = None, timings: Timings | None = None) -> None:
    results, runtime = setting.results, {"dtype": dtype} if dtype else {}
    hardware = pick_hardware(load_recipe(name).runtime)  # first, so that it can measure the CUDA context
    if hardware.cuda and hardware.available_bytes() < 0.95 * free_gb(name) * GB:
        return results.add(skipped=f"It needs a GPU with {free_gb(name)} GB free.")
    recipe = load_recipe(setting.write_recipe(name, runtime=runtime))
    hardware = pick_hardware(recipe.runtime)
    samples = _short_samples(4 if setting.rehearse else 32)
    adapter, ours, loss_scale = _measure(setting, recipe, hardware, int(free_gb(name) * GB), timings, samples)

    release_gpus()
    stock = stock_gradient(recipe, hardware, adapter, samples, loss_scale / 4)  # ours may be close to an overflow
    error = relative_error([ours], [stock])
    results.add(gradient_error=error)
    if not error <= GRADIENT_LIMIT[hardware.dtype]:
        results.add_problem(f"The gradient is {error:.1%} from stock PEFT's.")


def plan_in(recipe: Recipe, hardware: Hardware, free: int) -> Plan:
    """Returns the plan that a user would get with so much VRAM free."""
    work = plan_recipe(recipe, load_config(recipe.model.name), hardware).work
    free = min(free, hardware.available_bytes())
    plan = make_plan(work, default_budget(work, free, hardware.context), hardware.context)
    require_fit(plan)
    return plan


def _measure(
    setting: Setting, recipe: Recipe, hardware: Hardware, free: int, timings: Timings | None, samples: list[Sample]
) -> tuple[dict[str, Tensor], Tensor, float]:
    """Runs each phase at its worst. Returns a random adapter, its gradient on `samples`, and the loss scale."""
    results, plan = setting.results, plan_in(recipe, hardware, free)
    with contextlib.closing(Phases(hardware)) as phases:
        engine, plan = load_engine(recipe, read_model_files(recipe)[1], hardware, plan, True, timings)
        phases.end("load")
        paths = dataclasses.asdict(engine.policy.paths)
        results.add(dtype=str(hardware.dtype), plan=plan.as_json(), paths=paths, timings=engine.timings)
        _evaluate(engine, plan)
        phases.end("eval")
        with trial_adapter(engine.policy.adapter):  # a new adapter is zero, and would hide a sampler that ignored it
            sums = worst_step(engine, plan, phases).sums
            rows, gap = phases.beside(plan), sums["gap"] / sums["tokens"]
            results.add(phases=rows, logprob_gap=gap)
            engine.forward_backward(engine.with_reference(samples, 1.0), Objective(beta=recipe.loss.beta), 1.0)
            adapter, scale = engine.policy.adapter, engine.loss_scale.value
            found = adapter.named(adapter.weights.to("cpu", copy=True)), adapter.grad.cpu() / scale, scale
    for problem in memory_problems(rows, plan, free):
        results.add_problem(problem)
    if not gap <= GAP_LIMIT[hardware.dtype]:
        results.add_problem(f"The sampler's log-probs are {gap:.3f} from the trainer's.")
    return found


def _evaluate(engine: Engine, plan: Plan) -> None:
    """At its full width. The KV cache is allocated whole at the start, so short completions reach the peak."""
    params = SamplingParams(1, min(plan.work.new_tokens, 64), (), temperature=0.0)
    engine.sample(worst_requests(plan.choices.evaluation.width, plan.work.prompt_tokens), params, "evaluation")


def _short_samples(length: int) -> list[Sample]:
    """Returns two groups of two, short enough for the stock model to take them on the same GPU."""
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 500), k=2 * length) for _ in range(2)]
    return [
        Sample.of(prompt, Trajectory.single_turn(rng.choices(range(3, 500), k=length)), advantage, 1 / (4 * length))
        for prompt in prompts
        for advantage in (1.0, -0.5)
    ]


def memory_problems(phases: list[dict[str, Any]], plan: Plan, free: int) -> list[str]:
    """Holds each of the readings that `Phases` takes to its own limit. A CPU has only the first."""
    problems = []
    for row in phases:
        planned_tensors = row["predicted_gb"] * GB - plan.allowance
        limits = {
            "measured_gb": ("The peak with the CUDA context", "the budget", plan.budget),
            "tensors_gb": ("Peak allocated memory", "the plan", planned_tensors + WORKSPACES),
            # This reading counts the context's growth as it happened, and again as it was allowed for.
            "driver_gb": ("The driver's count", "what such a GPU has free", free + CONTEXT_GROWTH),
        }
        for key, (what, limit_name, limit) in limits.items():
            if row.get(key, 0) > limit / GB + ROUNDING_GB:
                problems.append(f"{what} is {row[key]:.2f} GB in {row['phase']}, and {limit_name} is {limit / GB:.2f}.")
    return problems
