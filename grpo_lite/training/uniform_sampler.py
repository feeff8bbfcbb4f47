"""`rollout.selection: uniform`: each prompt in turn gets a whole group from the present policy, as in the paper."""

from typing import Any

from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.training.group_sampler import TRAINING, GroupSampler, StepGroups
from grpo_lite.training.metrics import Meter


class UniformSampler(GroupSampler):
    position = 0  # in the order of prompts

    def sample(self, step: int, temperature: float, meter: Meter) -> StepGroups:
        settings, wanted = self.task.recipe.rollout, self.task.recipe.train.prompts_per_step

        def draw(count: int) -> list[ScoredGroup]:
            examples, seed = self.order.take(self.position, count), (self.seed, TRAINING, self.position)
            self.position += count
            return self.score(examples, self.roll_out(examples, seed, step, temperature, meter), step, meter)

        sampled = draw(wanted)
        for _ in range(settings.max_resamples if settings.dynamic_sampling else 0):
            missing = wanted - sum(not group.flat for group in sampled)  # DAPO replaces flat groups
            if missing and self.has_time_for_more(sampled, meter):
                sampled += draw(missing)
        chosen = sorted(sampled, key=lambda group: group.flat)[:wanted] if settings.dynamic_sampling else sampled
        return StepGroups(sampled, chosen)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.position = state["position"]
