"""What to change when a recipe does not fit."""

import dataclasses
import logging
import math
from typing import Any

from grpo_lite.base.choices import GB
from grpo_lite.base.errors import InputError
from grpo_lite.model.families import caveats
from grpo_lite.planner.plan import Plan
from grpo_lite.planner.search import make_plan

log = logging.getLogger(__name__)


def advice(plan: Plan) -> list[str]:
    """Changes that would each make the plan fit."""
    work = plan.work

    def fits(**changes: Any) -> bool:
        return make_plan(dataclasses.replace(work, **changes), plan.budget, plan.context).fits

    changes = [f"runtime.memory={math.ceil(plan.peak / GB * 10) / 10:g}GB"]
    if not work.nf4 and fits(nf4=True):
        changes.append("model.quantization=nf4")
    if not work.int8_head and fits(int8_head=True):
        changes.append("model.head=int8")
    for name, setting in (("new_tokens", "rollout.max_new_tokens"), ("prompt_tokens", "data.max_prompt_tokens")):
        halves = (getattr(work, name) >> shift for shift in range(1, 20))
        if value := next((value for value in halves if value >= 64 and fits(**{name: value})), None):
            changes.append(f"{setting}={value}" if not work.episodic else f"a lower {setting}")
    lora = dataclasses.replace(work.lora, rank=max(1, work.lora.rank // 2))
    if not work.reference_adapter and lora != work.lora:  # a starting adapter brings its own
        if fits(lora=lora):
            changes.append(f"lora.rank={lora.rank}")
        elif not work.int8_head and "model.head=int8" not in changes and fits(lora=lora, int8_head=True):
            changes.append(f"model.head=int8 with lora.rank={lora.rank}")
    return [*changes, "a smaller model"]


def warn_of_caveats(plan: Plan) -> None:
    for caveat in caveats(plan.work.spec.family, plan.work.float16, plan.work.nf4):
        log.warning("%s", caveat)


def require_fit(plan: Plan, checked: bool = False) -> None:
    if not plan.fits:
        this = "Without the fast paths that failed their checks, this" if checked else "This"
        raise InputError(
            f"{this} recipe needs {plan.peak / GB:.2f} GB at the least, and the budget is {plan.budget / GB:.2f} GB. "
            f"Any one of these would make it fit: {'; '.join(advice(plan))}."
        )
