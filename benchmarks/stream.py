"""What the adaptive stream buys a recipe on its GPU, by count. It needs no GPU and no download.

python -m benchmarks.stream

The real planner, scheduler, stream and prompt picker run `card-6gb` in 5 GB. Lengths and rewards are scripted: of the
prompts, 70% are always right, 10% never, and 20% half the time. Seconds are `plan`'s estimates for an RTX 3060.
"""

import random
import weakref
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import torch

from benchmarks.cache import SPREAD
from benchmarks.count import STOP, ScriptedDecoder, fake_tensors
from grpo_lite.base.distributed import World
from grpo_lite.base.hardware import Hardware
from grpo_lite.data.dataset import Dataset, Example
from grpo_lite.data.rows import Row
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.planner import speed
from grpo_lite.planner.for_recipe import plan_recipe
from grpo_lite.planner.gpus import named_gpu
from grpo_lite.recipe import load_recipe
from grpo_lite.rewards.first_look import first_look_size
from grpo_lite.rollout.batch import DecodeRow
from grpo_lite.rollout.drivers import SingleTurns
from grpo_lite.rollout.scheduler import Scheduler
from grpo_lite.rollout.stream import OpenGroup, Stream
from grpo_lite.rollout.trajectory import Request, SamplingParams
from grpo_lite.training.prompt_picker import Outcome, Pick, PromptPicker

ROWS, PROMPT_TOKENS, MEAN_LENGTH, CAP = 7500, 110, 260, 1024
GROUP, BATCH, MOST_BATCHES = 8, 4, 4


class EndingByChance(ScriptedDecoder):
    """A completion's length follows from its random numbers, so it is the same after being carried over."""

    def decode(self, rows: Sequence[DecodeRow], steps: int) -> tuple[list[list[int]], list[list[float]]]:
        self.steps += [self.shape(rows)] * steps
        tokens = [[0] * steps for _ in rows]
        for row, completion in zip(tokens, self.scheduler.running):
            length = round(
                MEAN_LENGTH * random.Random(float(completion.uniforms[0])).lognormvariate(-(SPREAD**2) / 2, SPREAD)
            )
            if (left := length - completion.length) <= steps:
                row[left - 1] = STOP
        return tokens, [[0.0] * steps for _ in rows]


class Scripted:
    """Owns a stream as `AdaptiveSampler` does once its steps have their full size, with scripted rewards."""

    def __init__(self, first_look: int) -> None:
        self.first_look, self.takes_the_rest = first_look, first_look < GROUP
        self.rewards: dict[OpenGroup, list[bool]] = {}
        examples = [Example(Row("", str(n), None, {}), [1]) for n in range(ROWS)]
        self.picker, self.rng = PromptPicker(Dataset(examples, []), seed=0), random.Random(0)
        self.picks: dict[tuple[int, ...], Pick] = {}
        self.scored: list[tuple[Pick, float]] = []

    def next_group(self) -> OpenGroup:
        pick = self.picker.next()
        self.picks[(pick.number,)] = pick
        return OpenGroup.new(Request([2 + pick.row] * PROMPT_TOKENS, (pick.number,)), self.first_look)

    def rewards_of(self, group: OpenGroup) -> list[bool]:
        row, rewards = self.picks[group.request.seed].row, self.rewards.setdefault(group, [])
        chance = 1.0 if row % 10 < 7 else 0.0 if row % 10 == 7 else 0.5
        rewards += [self.rng.random() < chance for _ in group.members[len(rewards) :]]
        return rewards

    def more_for(self, groups: Sequence[OpenGroup]) -> list[int]:
        return [0 if any(self.rewards_of(group)) else GROUP - len(group.members) for group in groups]

    def on_whole(self, group: OpenGroup, place: int) -> None: ...

    def take(self, batch: Sequence[OpenGroup]) -> bool:
        self.scored += [(self.picks[group.request.seed], fmean(self.rewards_of(group))) for group in batch]
        enough = min(sum(0 < mean < 1 for _, mean in self.scored), sum(pick.in_turn for pick, _ in self.scored))
        return enough < BATCH and len(self.scored) < MOST_BATCHES * BATCH


def count(selection: str, steps: int, first_look: bool = True) -> dict[str, float]:
    sets = [f"rollout.selection={selection}", f"rollout.first_look={first_look}", "runtime.memory=5GB"]
    recipe, config = load_recipe("card-6gb", sets), shape_config("Qwen3-4B")
    plan, rates = (
        plan_recipe(recipe, config, Hardware(torch.device("cuda"), torch.bfloat16)),
        named_gpu("RTX 3060").rates,
    )
    work, streams, model = plan.work, selection == "adaptive", skeleton(config)
    params = SamplingParams(GROUP, CAP, (STOP,), stream_prefix=() if streams else None)
    owner, carried, totals = Scripted(first_look_size(recipe)), [], Counter[str]()
    with fake_tensors(), torch.no_grad():
        policy = assemble(model, Hardware(torch.device("meta"), torch.bfloat16, graphs=True), LoraSpec(), nf4=False)
        decoder = EndingByChance(policy, params, plan.choices.rollout)
        for _ in range(steps):
            decoder.steps, decoder.prefills, owner.scored = [], [], []
            batch = [] if streams else [owner.next_group() for _ in range(BATCH)]
            driver = (
                Stream(owner, carried, BATCH, params, World()) if streams else SingleTurns([x.request for x in batch])
            )
            scheduler = Scheduler(decoder, driver.requests())
            decoder.scheduler = weakref.proxy(scheduler)
            driver.drive(scheduler)
            if streams:
                carried = driver.left_open()
                sizes = [len(group.completions) for group in driver.groups()]
                owner.picker.observe([(pick, Outcome(0 < x < 1, x, n)) for (pick, x), n in zip(owner.scored, sizes)])
            else:
                owner.take(batch)
            useful = [group for group, (_, mean) in zip(driver.groups(), owner.scored) if 0 < mean < 1]
            taught = sum(completion.length for group in useful for completion in group.completions)
            prefilled = sum(len(chunk.tokens) for chunks in decoder.prefills for chunk in chunks)
            totals["seconds"] += sum(speed.decode_seconds(work, rates, shape.rows) for shape in decoder.steps)
            totals["seconds"] += speed.pass_seconds(work, rates, prefilled)
            totals["seconds"] += speed.update_seconds(plan, rates, taught + PROMPT_TOKENS * len(useful))
            totals.update(
                tokens=scheduler.progress.tokens, steps=scheduler.decode_steps, groups=len(useful), taught=taught
            )
    return {
        "rows a decode step": totals["tokens"] / totals["steps"],
        "share of tokens in groups that teach": totals["taught"] / totals["tokens"],
        "useful groups a minute": 60 * totals["groups"] / totals["seconds"],
    }


def main() -> None:
    for selection, steps, first_look in (("uniform", 300, False), ("adaptive", 120, False), ("adaptive", 400, True)):
        counts = count(selection, steps, first_look)
        print(selection + ", with a first look" * first_look, {name: round(x, 2) for name, x in counts.items()})


if __name__ == "__main__":
    main()
