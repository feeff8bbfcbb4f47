"""`grpo-lite doctor`, in a form to paste into a bug report."""

import json
from collections.abc import Sequence
from typing import Any

from grpo_lite.base.hardware import UnsupportedGpuError, pick_hardware, unused_gpu
from grpo_lite.checks.timings import describe
from grpo_lite.display.output import out, say, table
from grpo_lite.doctor.benchmark import run_benchmark
from grpo_lite.doctor.diagnosis import diagnose
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.planner.for_recipe import plan_recipe
from grpo_lite.recipe import load_recipe

# The default shape, and the step's size.
ON_A_GPU = "Qwen2.5-1.5B", ["data.max_prompt_tokens=256", "rollout.max_new_tokens=512"]
ON_A_CPU = "small", ["data.max_prompt_tokens=64", "rollout.max_new_tokens=32"]


def run_doctor(as_json: bool, benchmark: bool, shape: str | None, overrides: Sequence[str]) -> bool:
    """Says whether all is well."""
    try:
        hardware, gpu_problem = pick_hardware(load_recipe("quickstart", overrides).runtime), unused_gpu()
    except UnsupportedGpuError as error:  # the rest of the report is still worth having
        overrides = [*overrides, "runtime.device=cpu"]
        hardware, gpu_problem = pick_hardware(load_recipe("quickstart", overrides).runtime), str(error)
    default_shape, sizes = ON_A_GPU if hardware.cuda else ON_A_CPU
    config = shape_config(shape or default_shape) if benchmark else None
    found = diagnose(hardware, gpu_problem)
    if not as_json:
        _show_diagnosis(found)
    if config:
        recipe = load_recipe("quickstart", ["eval.limit=0", *sizes, *overrides])
        plan, work = plan_recipe(recipe, config, hardware), recipe.rollout
        title = (
            f"{shape or default_shape} with random weights ({recipe.model.quantization}, "
            f"{recipe.model.head} head, rank "
            f"{recipe.lora.rank}): {plan.work.prompts} prompts of {plan.work.prompt_tokens} tokens x {work.group_size} "
            f"completions of {work.max_new_tokens}"
        )
        say(f"Running two steps of {title}", "dim")
        found["benchmark"] = {"workload": title} | run_benchmark(config, plan, hardware)
        if not as_json:
            _show_benchmark(found["benchmark"])
    if as_json:
        print(json.dumps(found, indent=2))
    return found["ok"]


def _show_diagnosis(found: dict[str, Any]) -> None:
    for name, value in (found["machine"] | found["versions"]).items():
        say(f"{name:<14}{value}", console=out)
    out.print()
    for check in found["checks"]:
        style = {"ok": "green", "failed": "red"}.get(check["status"], "yellow")
        say(f"{check['status']:<9}{check['name']}" + (f": {check['detail']}" if check["detail"] else ""), style, out)
    if found["timings"]:
        say(
            f"\nTimings on {found['timed_model']}; a run on a GPU times its own model and takes the faster:",
            console=out,
        )
        for line in describe(found["timings"]):
            say(f"  {line}", console=out)


def _show_benchmark(found: dict[str, Any]) -> None:
    plan, step, limit = found["plan"], found["decode_step_ms"], found["decode_limit_ms"]
    say(f"\n{found['workload']}, in {plan['budget_gb']:.2f} GB", console=out)
    columns = [
        name
        for name in ("predicted_gb", "measured_gb", "tensors_gb", "driver_gb", "seconds")
        if name in found["phases"][0]
    ]
    rows = [[row["phase"], *(f"{row[name]:.2f}" for name in columns)] for row in found["phases"]]
    out.print(table(["phase", *(name.replace("_gb", " GB") for name in columns)], rows))
    lines = [
        "It ran out of memory, and went on with a smaller plan." if found["shrank"] else "The plan held.",
        f"Decode step of {found['decode_rows']} rows: {step:.2f} ms, {step / limit:.1f} times "
        f"the limit of {limit:.2f} ms "
        f"(at the measured {found['bandwidth_gb_per_s']:.0f} GB/s and {found['tflops']:.3g} TFLOPS).",
        *(f"Timed: {line}." for line in describe(found["timings"])),
        f"Paths: {', '.join(f'{name}={value}' for name, value in found['paths'].items())}",
        f"Choices: {json.dumps(plan['choices'])}",
    ]
    say("\n".join(lines), console=out)
