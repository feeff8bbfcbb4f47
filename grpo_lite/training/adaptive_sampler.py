"""`rollout.selection: adaptive`: a step samples until enough groups teach, from prompts that are likely to."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from grpo_lite.engine.engine import Engine
from grpo_lite.rewards.first_look import deciding_reward, first_look_size
from grpo_lite.rollout.stream import OpenGroup, Stream
from grpo_lite.rollout.trajectory import Group, Request, Trajectory
from grpo_lite.task.scoring import ScoredGroup, known
from grpo_lite.task.task import Task
from grpo_lite.training.clock import Clock
from grpo_lite.training.group_sampler import TRAINING, GroupSampler, StepGroups
from grpo_lite.training.metrics import Meter
from grpo_lite.training.prompt_picker import Outcome, Pick, PromptPicker, Scores
from grpo_lite.training.usefulness import Usefulness, spread


class AdaptiveSampler(GroupSampler):
    """Groups are scored in batches of `train.prompts_per_step`, so a user's function sees batches of one size."""

    def __init__(self, task: Task, engine: Engine, clock: Clock) -> None:
        super().__init__(task, engine, clock)
        self.settings, self.wanted = task.recipe.rollout, task.recipe.train.prompts_per_step
        self.picker, self.usefulness = PromptPicker(task.dataset, self.seed), Usefulness(task.recipe, task.rubric)
        if engine.policy.paths.shared_prompts:
            self.first_look_size = first_look_size(task.recipe)
        # With first looks, twice as many groups are open. Those that are whole would go stale if they had to wait.
        self.takes_the_rest = self.first_look_size < self.settings.group_size
        self.carried: list[OpenGroup] = []
        self.picks: dict[tuple[int, ...], Pick] = {}  # of the open groups, by their seeds
        # Of the step under way.
        self.step, self.meter = 0, Meter(engine.policy.hardware)
        self.scored: list[tuple[Pick, ScoredGroup]] = []
        self.first_looks: list[tuple[Pick, ScoredGroup]] = []  # that ended in it, though their groups may go on

    def sample(self, step: int, temperature: float, meter: Meter) -> StepGroups:
        self.step, self.meter, self.scored, self.first_looks = step, meter, [], []
        carried_in = _tokens_in(self.carried)
        if self.task.episode_runner or not self.engine.policy.paths.shared_prompts:
            self._sample_whole_batches(temperature)
        else:
            params = self.task.stream_params(temperature)
            stream = Stream(self, self.carried, self.wanted, params, self.engine.world)
            meter.count(self.engine.sample(stream, params))
            self.carried = stream.left_open()

        groups, taught = [group for _, group in self.scored], self._taught()
        self._tell_picker(taught)
        tokens, carried_out = sum(sum(group.lengths) for group in groups), _tokens_in(self.carried)
        metrics = self.picker.estimate() | {
            "useful_groups": statistics.fmean(taught),
            "groups_returned": sum(not pick.in_turn for pick, _ in self.scored),
            "completion_tokens": tokens + carried_out - carried_in,
            "rollout/carried_tokens": carried_out,
        }
        first_looks = [group for _, group in self.first_looks]
        return StepGroups(groups, self._choose(groups, taught), metrics, first_looks)

    def _tell_picker(self, taught: list[bool]) -> None:
        """A group that was not scored says nothing of its prompt."""
        outcomes = [
            (pick, Outcome(teaches, group.level, len(group.rewards)))
            for (pick, group), teaches in zip(self.scored, taught)
            if known(group.rewards)
        ]
        self.picker.observe(outcomes)
        self.picker.update_estimate([(pick, _means(group)) for pick, group in self.first_looks if known(group.rewards)])

    def _taught(self) -> list[bool]:
        return [self.usefulness.teaches(pick.source, group) for pick, group in self.scored]

    def _wants_more(self) -> bool:
        """A step needs its useful groups, and as many turns of the data for its estimate of the reward."""
        needed = self.task.recipe.train.useful_groups(self.step)
        turns = sum(pick.in_turn + pick.passed_over for pick, _ in self.scored)
        is_within_bound = len(self.scored) < (1 + self.settings.max_resamples) * self.wanted
        is_scoring = any(known(group.rewards) for _, group in self.scored)
        lacks = min(sum(self._taught()), turns) < needed
        groups = [group for _, group in self.scored]
        return is_within_bound and is_scoring and lacks and self.has_time_for_more(groups, self.meter)

    def _choose(self, groups: list[ScoredGroup], taught: list[bool]) -> list[ScoredGroup]:
        """Returns the groups that taught. If they are too few, those with the next largest differences make them up."""
        if not self.task.recipe.loss.skip_flat_groups:
            return groups
        useful = [group for group, teaches in zip(groups, taught) if teaches]
        others = [group for group, teaches in zip(groups, taught) if not teaches and not group.flat]
        others.sort(key=lambda group: -spread(group.rewards))
        return useful + others[: max(0, self.wanted - len(useful))] or groups[:1]

    def _score(self, picks: Sequence[Pick], mine: Sequence[Group]) -> list[tuple[Pick, ScoredGroup]]:
        groups = self.score([self.picker.example(pick) for pick in picks], mine, self.step, self.meter)
        return list(zip(picks, groups))

    def _score_open(self, groups: Sequence[OpenGroup]) -> list[tuple[Pick, ScoredGroup]]:
        mine = [group.as_group() for group in self.engine.world.share_of(groups)]
        return self._score([self.picks[group.request.seed] for group in groups], mine)

    def _add_to_step(self, scored: Sequence[tuple[Pick, ScoredGroup]]) -> None:
        for pick, group in scored:
            self.usefulness.note(pick.source, group)
        self.scored += scored
        if self.first_look_size == self.settings.group_size:
            self.first_looks += scored

    def _sample_whole_batches(self, temperature: float) -> None:
        """Carries nothing over: episodes hold live environments, and the unbatched fallback has no rows to refill."""
        begun, self.carried = [self.picks.pop(group.request.seed) for group in self.carried], []
        while not self.scored or self._wants_more():
            picks = [begun.pop(0) if begun else self.picker.next() for _ in range(self.wanted)]
            examples, seed = [self.picker.example(pick) for pick in picks], self._request(picks[0]).seed
            self._add_to_step(self._score(picks, self.roll_out(examples, seed, self.step, temperature, self.meter)))

    def _request(self, pick: Pick) -> Request:
        return Request(self.picker.example(pick).tokens, (self.seed, TRAINING, pick.number, 0))

    def _open(self, pick: Pick) -> OpenGroup:
        group = OpenGroup.new(self._request(pick), self.first_look_size)
        self.picks[group.request.seed] = pick
        return group

    def _look_at(self, groups: Sequence[OpenGroup]) -> list[OpenGroup]:
        """Scores these first looks, and returns those that have no right completion."""
        looks = self._score_open(groups)
        self.first_looks += looks
        place = deciding_reward(self.task.recipe)
        assert place is not None
        label = self.task.rubric.functions[place].label
        return [group for group, (_, look) in zip(groups, looks) if 1.0 not in look.parts[label]]

    # The next four methods are what a `Stream` asks of its owner.

    def next_group(self) -> OpenGroup:
        return self._open(self.picker.next())

    def more_for(self, groups: Sequence[OpenGroup]) -> list[int]:
        halves = [group for group in groups if len(group.members) < self.settings.group_size]
        failed = self._look_at(halves) if halves else []
        return [self.settings.group_size - len(group.members) if group in failed else 0 for group in groups]

    def on_whole(self, group: OpenGroup, place: int) -> None:
        if place in self.engine.world.share_of(range(self.wanted)):
            self.task.start_slow_rewards(
                self.picker.example(self.picks[group.request.seed]), group.as_group(), self.step
            )

    def take(self, batch: Sequence[OpenGroup]) -> bool:
        self._add_to_step(self._score_open(batch))
        for group in batch:
            del self.picks[group.request.seed]
        return self._wants_more()

    @property
    def _shape_of_groups(self) -> list[Any]:
        return [self.first_look_size, self.settings.group_size, self.settings.max_new_tokens, self.settings.stop]

    def state_dict(self) -> dict[str, Any]:
        carried = [
            {
                "pick": dataclasses.asdict(self.picks[group.request.seed]),
                "members": [vars(member) for member in group.members],
                "ended": list(group.ended),
            }
            for group in self.carried
        ]
        return super().state_dict() | {
            "sources": self.picker.state_dict(),
            "spreads": dict(self.usefulness.recent),
            "carried": carried,
            "shape_of_groups": self._shape_of_groups,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carried groups start again if the resume has changed their size, their cap or their stop texts."""
        super().load_state_dict(state)
        self.picker.load_state_dict(state["sources"])
        self.usefulness.recent = dict(state["spreads"])
        self.carried = [self._open(Pick(**stored["pick"])) for stored in state["carried"]]
        if state["shape_of_groups"] == self._shape_of_groups:
            for group, stored in zip(self.carried, state["carried"]):
                group.members, group.ended = [Trajectory(**member) for member in stored["members"]], stored["ended"]


def _means(group: ScoredGroup) -> Scores:
    columns = {"reward": group.rewards} | {f"rewards/{label}/mean": part for label, part in group.parts.items()}
    return {name: statistics.fmean(known(column)) for name, column in columns.items() if known(column)}


def _tokens_in(groups: Sequence[OpenGroup]) -> int:
    return sum(member.length for group in groups for member in group.members)
