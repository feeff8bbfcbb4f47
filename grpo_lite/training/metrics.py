"""A step's line of `metrics.jsonl`, with TRL's names where it has one, and its lines of `completions.jsonl`."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo_lite.base.choices import GB
from grpo_lite.base.hardware import Hardware
from grpo_lite.engine.engine import Gradient
from grpo_lite.environments.episode import COUNTS
from grpo_lite.objective import sample_std
from grpo_lite.recipe.schema import Loss
from grpo_lite.rollout.trajectory import Rollout
from grpo_lite.task.scoring import ScoredGroup, reward_matrix


class Meter:
    """Time and peak memory of each phase of a step, and the work of its rollouts."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.began = hardware, hardware.clock()
        self.seconds: dict[str, float] = {}
        self.peaks: dict[str, float] = {}
        self.decode_steps = self.recomputed_tokens = 0
        self.reward_seconds = 0.0  # a part of the rollout's

    def count(self, rollout: Rollout) -> None:
        self.decode_steps += rollout.decode_steps
        self.recomputed_tokens += rollout.recomputed_tokens

    @contextlib.contextmanager
    def waiting_for_rewards(self) -> Iterator[None]:
        start = self.hardware.clock()
        yield
        self.reward_seconds += self.hardware.clock() - start

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.hardware.reset_peak()
        start = self.hardware.clock()
        yield
        self.seconds[name], self.peaks[name] = self.hardware.clock() - start, self.hardware.peak_bytes() / GB


def reward_metrics(
    groups: Sequence[ScoredGroup],
    loss: Loss,
    estimates: Mapping[str, float] | None = None,
    first_looks: Sequence[ScoredGroup] = (),
) -> dict[str, Any]:
    """Counts are over all `groups`. Mean rewards and lengths are over the `first_looks`, if there are any.

    The sampler's `estimates` replace these figures, unless nothing was scored.
    """
    looks = first_looks or groups
    rewards = reward_matrix(looks)
    metrics: dict[str, Any] = {"reward": rewards.nanmean().item(), "reward_std": sample_std(rewards.flatten()).item()}
    for label in groups[0].parts:
        scores = [score for group in looks for score in group.parts[label] if score is not None]
        metrics[f"rewards/{label}/mean"] = statistics.fmean(scores) if scores else None
        metrics[f"rewards/{label}/std"] = statistics.stdev(scores) if len(scores) > 1 else 0.0
        metrics[f"rewards/{label}/unscored"] = sum(group.parts[label].count(None) for group in groups)
    for group in groups:
        metrics = metrics | {name: value for name, value in group.logged.items() if name not in metrics}
    if episodes := [counts for group in groups for counts in group.counts]:
        metrics |= {name: statistics.fmean(counts.get(name, 0) for counts in episodes) for name in COUNTS}
        metrics["tools/failure_frequency"] = metrics["tools/errors"] / (metrics["tools/call_frequency"] or 1)
    metrics |= {
        "frac_reward_zero_std": statistics.fmean(group.flat for group in groups),
        "useful_groups": statistics.fmean(group.teaches(loss.mask_truncated) for group in groups),
        "groups_sampled": len(groups),
        "completions/mean_length": statistics.fmean(length for group in looks for length in group.lengths),
        "completions/clipped_ratio": statistics.fmean(cut for group in looks for cut in group.truncated),
        "completion_tokens": sum(sum(group.lengths) for group in groups),
    }
    unscored = {name for name, value in metrics.items() if value is None or math.isnan(value)}
    return metrics | {name: value for name, value in (estimates or {}).items() if name not in unscored}


def update_metrics(
    gradients: Sequence[Gradient], meter: Meter, lr: float, temperature: float, drift: float | None
) -> dict[str, Any]:
    """Per-token figures are over the tokens that went through the update. `drift` is the KL if the loss has none."""
    first = gradients[0].sums

    def per_token(name: str) -> float:
        return sum(gradient.sums[name] / gradient.sums["tokens"] for gradient in gradients) / len(gradients)

    return {
        "kl": per_token("kl") if drift is None else drift,
        "kl/capped_tokens": int(gradients[-1].sums["capped"]),
        "entropy": per_token("entropy"),
        "loss": sum(gradient.sums["loss"] for gradient in gradients) / len(gradients),
        "grad_norm": sum(gradient.norm for gradient in gradients) / len(gradients),
        "clip_ratio/region_mean": per_token("clipped"),
        "logprob_gap": first["gap"] / max(first["tokens"] - first["stale"], 1),
        "stale_share": per_token("stale"),
        "sensitivity": gradients[0].sensitivity,
        "temperature": temperature,
        "learning_rate": lr,
        "trained_tokens": int(sum(gradient.sums["tokens"] for gradient in gradients)),
        "rollout/decode_steps": meter.decode_steps,
        "rollout/recomputed_tokens": meter.recomputed_tokens,
        "step_time": sum(meter.seconds.values()),
        **{f"time/{phase}": seconds for phase, seconds in meter.seconds.items()},
        "time/rewards": meter.reward_seconds,
        "memory/peak_gb": max(meter.peaks.values()),
        **{f"memory/{phase}_gb": peak for phase, peak in meter.peaks.items()},
    }


def completion_lines(step: int, groups: Sequence[ScoredGroup], first_look_size: int) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "group": number,
            "prompt": item.row.prompt,
            "answer": item.row.answer,
            "completion": item.text,
            "reward": group.rewards[at],
            "rewards": {label: scores[at] for label, scores in group.parts.items()},
            "tokens": group.lengths[at],
            "truncated": group.truncated[at],
        }
        | ({"after_first_look": True} if at >= first_look_size else {})
        | item.logged
        for number, group in enumerate(groups, 1)
        for at, item in enumerate(group.inputs)
    ]
