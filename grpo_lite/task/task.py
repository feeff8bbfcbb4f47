"""A rollout for some examples: single turns, or episodes if the recipe has tools or an environment."""

import dataclasses
from collections.abc import Callable, Sequence

from grpo_lite.data.dataset import Example
from grpo_lite.engine.engine import Engine, Phase
from grpo_lite.environments.episode_runner import Player
from grpo_lite.rollout.trajectory import Group, Rollout, SamplingParams


def roll_out(
    engine: Engine,
    player: Player | None,
    examples: Sequence[Example],
    params: SamplingParams,
    seed: tuple[int, ...],
    phase: Phase = "rollout",
    on_done: Callable[[int, Group], None] | None = None,
) -> Rollout:
    """A group for each example of this process's share."""
    if player is None:
        return engine.rollout([example.tokens for example in examples], params, seed, phase, on_done)
    seeds = engine.world.share_of([(*seed, at) for at in range(len(examples))])
    with player.begin(engine.world.share_of(examples), seeds, params.group_size) as play:
        rollout = engine.play(play.requests, play.drive, params, phase)
    return dataclasses.replace(rollout, groups=play.groups())
