"""Fingerprints of what a score depends on, so that only like is compared with like."""

import hashlib
import json
from pathlib import Path
from typing import Any

from grpo_lite.base.functions import Function
from grpo_lite.recipe.values import file_of
from grpo_lite.rewards.reward_function import RewardFunction
from grpo_lite.run.files import digest

GRADING = "4"  # changes when a built-in reward starts to score replies, or to count votes, differently


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def code_of(function: RewardFunction) -> str | None:
    """Identifies the code of a reward, as far as it can be seen."""
    name = function.reward.name
    if isinstance(name, Function):
        return name.source
    return digest(Path(file_of(name))) if function.worker else GRADING
