"""Which prompt gets the next group, under `rollout.selection: adaptive`.

Prompts come in turn, in a shuffled order, and those that taught come back in between. A prompt that taught nothing,
or that is worded like those, is passed over in most of its turns, though never in all. A pick depends only
on earlier groups, never on the group that it starts, so it changes how much each prompt counts and not the direction
of that prompt's gradient.
"""

import dataclasses
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_lite.data.dataset import Dataset, Example
from grpo_lite.data.order import shuffled
from grpo_lite.training.likeness import Likeness

MOST_RETURNS = 2 / 3  # their share of the picks where no prompt in turn teaches; it falls to 0 where all do
RETURNS_IN_A_ROW = 4  # of one prompt; with more, a run learns a few prompts at the cost of the others
WAITING = 64  # prompts that taught and wait to come back; the oldest give way, as they may be solved by now
NEARLY_SOLVED = 0.7  # the estimated pass rate from which a prompt does not come back
LEAST_CHANCE = 1 / 8  # that a prompt takes its turn
FORGIVEN = 2  # misses after it has taught, since a prompt with rare successes mostly misses
MEMORY = 16  # groups over which `Source.teaching` averages
RECENT = 200  # groups in turn from which prompts are judged by their wording
TYPICAL = 32  # rows that are sampled to estimate what an average prompt is worth
STAND_INS = 24  # groups that stand for the prompts that were passed over

Scores = dict[str, float]  # a group's mean of the total reward and of each part, by the names in `metrics.jsonl`


@dataclass(frozen=True)
class Pick:
    number: int  # in the whole run; it seeds the group
    source: str
    row: int  # in its source
    returns: int = 0  # how often it has come back since its turn
    chance: float = 1.0  # that it had of taking its turn
    passed_over: int = 0  # rows whose turns came just before

    @property
    def in_turn(self) -> bool:
        return not self.returns


@dataclass(frozen=True)
class Outcome:
    """What a pick's group showed."""

    teaches: bool
    level: float  # where its mean reward lies, from its worst at 0 to its best at 1
    size: int  # completions in the group

    @property
    def is_nearly_solved(self) -> bool:
        """By Laplace's rule of succession, so that six right of eight count as that, and three of four do not."""
        return (self.level * self.size + 1) / (self.size + 2) >= NEARLY_SOLVED

    @property
    def worth(self) -> float:
        """A group that is nearly all right has little left to teach."""
        return 1 - self.level if self.teaches else 0.0


@dataclass
class Source:
    picks: int = 0
    turns: int = 0
    teaching: float = 0.5  # the share of groups in turn that taught, lately
    returns_due: float = 0.0
    waiting: list[list[int]] = field(default_factory=list)  # rows, each with the number of its return
    # By row, as text for the sake of JSON: how often in a row it taught nothing.
    misses: dict[str, int] = field(default_factory=dict)
    recent: list[tuple[int, float]] = field(default_factory=list)  # rows in turn, with their `Outcome.worth`
    # Scores of prompts that might have been passed over, each with the number of such prompts that it stands for.
    stand_ins: list[tuple[Scores, float]] = field(default_factory=list)
    estimate: Scores = field(default_factory=dict)  # over all of its rows


class PromptPicker:
    def __init__(self, dataset: Dataset, seed: int) -> None:
        order = dataset.order(seed)
        self.rows, self.weights, self.seed = order.sources, order.weights, seed
        self.sources = {label: Source() for label in self.rows}
        self.likeness: dict[str, Likeness] = {}  # by source, made from its `recent` when first needed

    def example(self, pick: Pick) -> Example:
        return self.rows[pick.source][pick.row]

    def next(self) -> Pick:
        """Picks the source that is furthest behind its weight, and then one of its rows."""
        number = sum(source.picks for source in self.sources.values())
        label = min(self.sources, key=lambda label: (self.sources[label].picks + 0.5) / self.weights[label])
        source = self.sources[label]
        source.picks += 1
        source.returns_due = min(source.returns_due, 1) + MOST_RETURNS * (1 - source.teaching)
        if source.waiting and source.returns_due >= 1:
            source.returns_due -= 1
            return Pick(number, label, *source.waiting.pop(0))
        first_turn = source.turns
        while True:
            epoch, place = divmod(source.turns, len(self.rows[label]))
            row = shuffled(len(self.rows[label]), self.seed, epoch)[place]
            source.turns += 1
            chance = max(self._chance(label, row), LEAST_CHANCE)
            if random.Random(f"{self.seed} {label} {source.turns}").random() < chance:
                return Pick(number, label, row, 0, chance, source.turns - first_turn - 1)

    def _chance(self, label: str, row: int) -> float:
        source, rows = self.sources[label], self.rows[label]
        misses = source.misses.get(str(row))
        if misses is not None and misses <= 0:
            return 1.0  # it has taught lately
        if label not in self.likeness:
            recent = [(rows[seen].row.prompt_text, worth) for seen, worth in source.recent]
            typical = [rows[at].row.prompt_text for at in shuffled(len(rows), self.seed, 0)[-TYPICAL:]]
            self.likeness[label] = Likeness(recent, typical)
        return min(0.5 ** (misses or 0), self.likeness[label].promise(rows[row].row.prompt_text) ** 2)

    def observe(self, outcomes: Sequence[tuple[Pick, Outcome]]) -> None:
        """Learns from a step's scored groups which prompts teach."""
        for pick, outcome in outcomes:
            source, row, teaches = self.sources[pick.source], str(pick.row), outcome.teaches
            if pick.in_turn:
                source.teaching += (teaches - source.teaching) / MEMORY
                source.recent = [*source.recent, (pick.row, outcome.worth)][-RECENT:]
                self.likeness.pop(pick.source, None)
            has_more_to_teach = teaches and not outcome.is_nearly_solved and pick.returns < RETURNS_IN_A_ROW
            if has_more_to_teach and all(pick.row != other for other, _ in source.waiting):
                source.waiting = [*source.waiting, [pick.row, pick.returns + 1]][-WAITING:]
            source.misses[row] = -FORGIVEN if teaches else source.misses.get(row, 0) + 1

    def update_estimate(self, scored: Sequence[tuple[Pick, Scores]]) -> None:
        """Takes in the mean scores of a step's first looks, from which `estimate` is made."""
        in_turn: dict[str, list[tuple[Scores, float]]] = {}
        for pick, score in scored:
            if pick.in_turn:
                source = self.sources[pick.source]
                if pick.chance < 1:
                    source.stand_ins = [*source.stand_ins, (score, 1 / pick.chance - 1)][-STAND_INS:]
                in_turn.setdefault(pick.source, []).append((score, 1))
                if pick.passed_over:
                    in_turn[pick.source].append((_weighted_means(source.stand_ins), pick.passed_over))
        for label, found in in_turn.items():
            self.sources[label].estimate = _weighted_means(found)

    def estimate(self) -> Scores:
        """Returns the mean scores over the whole training data, from the latest prompts in turn.

        Prompts that came back are left out. Chance alone decides which of the unpromising ones take their turn, so
        those that lately did stand for those that were passed over.
        """
        return _weighted_means([(source.estimate, self.weights[label]) for label, source in self.sources.items()])

    def state_dict(self) -> dict[str, Any]:
        return {label: dataclasses.asdict(source) for label, source in self.sources.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sources = {label: Source(**state[label]) for label in self.rows}
        self.likeness = {}


def _weighted_means(weighted: Sequence[tuple[Scores, float]]) -> Scores:
    names = dict.fromkeys(name for scores, _ in weighted for name in scores)
    return {name: statistics.fmean(*zip(*((x[name], weight) for x, weight in weighted if name in x))) for name in names}
