"""A rollout that keeps the decode batch full: a finished completion gives its row to the next one at once.

When a group's completions have ended, the stream's owner may give it more. The stream hands over whole groups in
batches, and ends when its owner has had enough. Groups that are still open then are carried over: the next stream goes
on with them, under the updated weights.

Every process holds the same list of open groups, and they exchange what has finished after each tick of a few decode
steps. So, unless memory limits the batch, a run does not depend on the number of processes or on CUDA graphs.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpo_lite.base.distributed import World
from grpo_lite.rollout.batch import MAX_STEPS
from grpo_lite.rollout.drivers import AnyScheduler
from grpo_lite.rollout.scheduler import Completion, Scheduler
from grpo_lite.rollout.trajectory import Continuation, Group, Request, SamplingParams, Trajectory

TICK = MAX_STEPS  # decode steps
OPEN_BATCHES = 4  # at most so many batches of groups are unfinished, since each group holds a prompt in the KV cache


@dataclass(eq=False)
class OpenGroup:
    """A group that has not been handed over yet."""

    request: Request
    members: list[Trajectory]  # as far as they have been written
    ended: list[bool]

    @classmethod
    def new(cls, request: Request, size: int) -> "OpenGroup":
        return cls(request, [Trajectory([], [], [], False)] * size, [False] * size)

    @property
    def unfinished(self) -> int:
        return self.ended.count(False)

    def grow(self, count: int) -> None:
        self.members = self.members + [Trajectory([], [], [], False)] * count
        self.ended = self.ended + [False] * count

    def as_group(self) -> Group:
        return Group(self.request.prompt, self.members)

    def carried_over(self) -> "OpenGroup":
        """Returns a copy in which every token so far counts as written by an older policy."""
        members = [dataclasses.replace(member, stale_tokens=member.length) for member in self.members]
        return OpenGroup(self.request, members, list(self.ended))


class StreamOwner(Protocol):
    takes_the_rest: bool  # whether, once it has had enough, it also takes the whole groups that are left, however few

    def next_group(self) -> OpenGroup:
        """Returns a new group to start."""

    def more_for(self, groups: Sequence[OpenGroup]) -> list[int]:
        """Is shown groups whose completions have all ended, and returns how many more each of them gets."""

    def on_whole(self, group: OpenGroup, place: int) -> None:
        """Is told early of a group of the next batch, so that slow rewards can start."""

    def take(self, batch: Sequence[OpenGroup]) -> bool:
        """Takes a batch of whole groups, and returns whether the stream should go on."""


class Stream:
    """A `Driver`. After running out of memory, each completion goes on from its last token."""

    def __init__(
        self, owner: StreamOwner, carried: Sequence[OpenGroup], batch_size: int, params: SamplingParams, world: World
    ) -> None:
        self.owner, self.batch_size, self.params, self.world = owner, batch_size, params, world
        self.whole = [group for group in carried if not group.unfinished]  # in the order in which they finished
        self.announced = 0  # of those
        self.taken: list[OpenGroup] = []
        self.process_of: dict[OpenGroup, int] = {}  # for each unfinished group, oldest first
        self.decoding: dict[Completion, tuple[OpenGroup, int]] = {}  # this process's, with their places in groups
        self.just_ended: list[Completion] = []  # which the other processes have not heard of
        for group in carried:
            if group.unfinished:
                self._assign(group)

    @property
    def rows(self) -> int:
        """The width of the decode batch, over all processes."""
        return self.batch_size * self.params.group_size

    def requests(self) -> list[Request]:
        return [request for request, _ in self._my_work()]

    def drive(self, scheduler: AnyScheduler) -> None:
        assert isinstance(scheduler, Scheduler)
        places = [(group, start.member) for request, group in self._my_work() for start in request.unfinished]
        self.decoding = {x: self.decoding[x] for x in self.just_ended} | dict(zip(scheduler.completions, places))
        while self._hand_over():
            if not scheduler.progress.phase:  # scoring has come between
                scheduler.progress.begin("rollout", len(self.decoding))
            self._refill(scheduler)
            self._tick(scheduler)
            self._exchange(self.just_ended, have_ended=True)
            self.just_ended = []
            self._grow_or_close(scheduler)
        self._exchange(list(self.decoding), have_ended=False)

    def groups(self) -> list[Group]:
        return [group.as_group() for group in self.taken]

    def left_open(self) -> list[OpenGroup]:
        """Returns the groups to carry over to the next stream."""
        return [group.carried_over() for group in (*self.whole, *self.process_of)]

    def _my_work(self) -> list[tuple[Request, OpenGroup]]:
        for completion, (group, member) in self.decoding.items():
            group.members[member] = _written(completion, group.members[member])
        ended = [self.decoding[completion] for completion in self.just_ended]
        mine = [group for group, process in self.process_of.items() if process == self.world.rank]
        work = [(self._request(group, ended), group) for group in mine]
        return [(request, group) for request, group in work if request.unfinished]

    def _request(self, group: OpenGroup, ended: Sequence[tuple[OpenGroup, int]] = ()) -> Request:
        starts = [
            Continuation(member, so_far, self.params.max_new_tokens)
            for member, so_far in enumerate(group.members)
            if not group.ended[member] and (group, member) not in ended
        ]
        return dataclasses.replace(group.request, unfinished=starts)

    def _assign(self, group: OpenGroup) -> None:
        """Gives the group to the process that has the fewest completions to write."""
        loads = [0] * self.world.size
        for other, process in self.process_of.items():
            loads[process] += other.unfinished
        self.process_of[group] = loads.index(min(loads))

    def _hand_over(self) -> bool:
        """Gives the owner each batch that is ready, and returns whether it wants more."""
        while True:
            batch = self.whole[: self.batch_size]
            for place in range(self.announced, len(batch)):
                self.owner.on_whole(batch[place], place)
            self.announced = len(batch)
            if len(batch) < self.batch_size:
                return True
            wants_more = self.owner.take(batch)
            self.taken, self.whole, self.announced = self.taken + batch, self.whole[self.batch_size :], 0
            if not wants_more:
                break
        if self.whole and self.owner.takes_the_rest:
            self.owner.take(self.whole)
            self.taken, self.whole = self.taken + self.whole, []
        return False

    def _refill(self, scheduler: Scheduler) -> None:
        while (
            sum(group.unfinished for group in self.process_of) < self.rows
            and len(self.process_of) < OPEN_BATCHES * self.batch_size
        ):
            self._start(self.owner.next_group(), scheduler)

    def _start(self, group: OpenGroup, scheduler: Scheduler) -> None:
        self._assign(group)
        if self.process_of[group] == self.world.rank:
            request = self._request(group)
            for start, completion in zip(request.unfinished, scheduler.add(request)):
                self.decoding[completion] = group, start.member

    def _tick(self, scheduler: Scheduler) -> None:
        """Decodes this process's share of the oldest completions. A row that ends stays empty until the next tick."""
        processes = [process for group, process in self.process_of.items() for _ in range(group.unfinished)]
        rows, last_step = processes[: self.rows].count(self.world.rank), scheduler.decode_steps + TICK
        while scheduler.decode_steps < last_step and len(self.just_ended) < rows:
            for completion in scheduler.advance(rows - len(self.just_ended), last_step - scheduler.decode_steps):
                scheduler.finish(completion)
                self.just_ended.append(completion)

    def _exchange(self, completions: Sequence[Completion], have_ended: bool) -> None:
        """Writes these completions into their groups, on every process."""
        groups, mine = list(self.process_of), []
        for completion in completions:
            group, member = self.decoding.pop(completion)
            mine.append((groups.index(group), member, _written(completion, group.members[member])))
        for of_process in self.world.gather([mine]):
            for at, member, trajectory in of_process:
                groups[at].members[member], groups[at].ended[member] = trajectory, have_ended

    def _grow_or_close(self, scheduler: Scheduler) -> None:
        ended = [group for group in self.process_of if not group.unfinished]
        for group, more in zip(ended, self.owner.more_for(ended) if ended else (), strict=True):
            del self.process_of[group]
            if more:
                group.grow(more)
                self._start(group, scheduler)
            else:
                self.whole.append(group)


def _written(completion: Completion, earlier: Trajectory) -> Trajectory:
    return dataclasses.replace(completion.trajectory(), stale_tokens=earlier.stale_tokens)
