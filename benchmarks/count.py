"""Counting live tensor bytes while the real rollout and update code runs. This is what checks the planner."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.allocator import CachingAllocator
from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.doctor.benchmark import worst_requests
from grpo_lite.engine.forward_backward import accumulate, compute_logprobs, micro_batches
from grpo_lite.engine.optimizer import Optimizer
from grpo_lite.engine.training_sample import Sample, with_logp_ref
from grpo_lite.model.linear import quantize
from grpo_lite.model.policy import Policy, assemble
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective
from grpo_lite.planner.plan import Plan
from grpo_lite.rollout.batch import MAX_STEPS, Batch, DecodeRow
from grpo_lite.rollout.cache import PagePool
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.drivers import SingleTurns
from grpo_lite.rollout.graphs import GraphChecks
from grpo_lite.rollout.prefill import Chunk
from grpo_lite.rollout.scheduler import Scheduler
from grpo_lite.rollout.trajectory import Request, SamplingParams, Trajectory

STOP = 1
ATTENTION_BACKWARD = torch.ops.aten._efficient_attention_backward.default


class LiveBytes(TorchDispatchMode):
    """Tracks each storage that an operator returns on `device`, until it is freed; and tells `allocator`, if given."""

    def __init__(self, device: str = "cpu", allocator: CachingAllocator | None = None) -> None:
        super().__init__()
        self.device, self.allocator, self.live, self.peak = device, allocator, 0, 0
        self._known: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Views and in-place results are not new. Most return their first argument's storage.
        first = args[0].untyped_storage() if args and isinstance(args[0], torch.Tensor) else None
        for tensor in result if isinstance(result, list | tuple) else (result,):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self.device:
                storage = tensor.untyped_storage()
                fresh = storage is not first or func is torch.ops.aten.lift_fresh.default
                if fresh and id(storage) not in self._known:
                    self._take(id(storage), storage.nbytes())
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        if hidden := _inside(func, args):
            self._take(0, hidden)
            self._free(0, hidden)
        return result

    def _take(self, key: int, size: int) -> None:
        self._known[key] = self.allocator.allocate(size) if self.allocator and size else None
        self.live += size
        self.peak = max(self.peak, self.live)

    def _free(self, key: int, size: int) -> None:
        if block := self._known.pop(key):
            self.allocator.release(block)
        self.live -= size

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.live
        return peak


def _inside(func: Any, args: Any) -> int:
    """Bytes that an operator allocates and frees within itself, where that is much."""
    if func is ATTENTION_BACKWARD:  # an fp32 gradient for the queries, padded to the longest segment
        (*_, heads, size), segments, longest = args[1].shape, len(args[6]) - 1, args[8]
        return 4 * segments * longest * heads * size
    if func.overloadpacket.__name__ == "gemm_4bit":  # the weight, where bitsandbytes chooses to dequantise it
        return math.prod(args[2]) * args[0].itemsize
    if func.overloadpacket.__name__ == "sort":  # a second set of values and indices
        return args[0].numel() * (args[0].itemsize + 8)
    return 0


class ScriptedDecoder(Decoder):
    """Lets the real scheduler run on tensors without data: completions get the lengths given, and no step is taken.

    It notes the work that it was asked for, so that `run_extremes` can do the part that takes the most memory.
    """

    def __init__(self, policy: Policy, params: SamplingParams, plan: RolloutPlan, lengths: Sequence[int] = ()) -> None:
        super().__init__(policy, params, plan, GraphChecks())
        self.lengths, self.prefills, self.steps = lengths, [], []

    def run(self, requests: Sequence[Request]) -> Scheduler:
        scheduler = Scheduler(self, requests)
        self.scheduler = weakref.proxy(scheduler)
        SingleTurns(requests).drive(scheduler)
        return scheduler

    def prepare(self, pool: PagePool, stages: Sequence[Sequence[Chunk]]) -> None:
        self.weights.drop_copies(pool.size * self.cache.pages.shape[1])
        self.pool = pool
        if chunks := [chunk for stage in stages for chunk in stage if chunk.tokens]:
            self.prefills.append(chunks)

    def decode(self, rows: Sequence[DecodeRow], steps: int) -> tuple[list[list[int]], list[list[float]]]:
        self.steps.append(self.shape(rows))
        tokens = [[0] * steps for _ in rows]
        for row, completion in zip(tokens, self.scheduler.running) if self.lengths else ():
            if (left := self.lengths[completion.index] - completion.length) <= steps:
                row[left - 1] = STOP
        return tokens, [[0.0] * steps for _ in rows]

    def run_extremes(self) -> None:
        """The fullest prefill pass, the end of the longest recomputation, and the widest and the largest step."""
        limit, work = self.plan.prefill_tokens, self.params.max_new_tokens - MAX_STEPS
        fullest, tokens, first = [], 0, self.prefills[0] if self.prefills else []
        for chunk in first:
            if (tokens := tokens + len(chunk.tokens)) <= limit or not fullest:
                fullest.append(next(chunk.pieces(limit)))
        longest = max((chunk.slots.shape[1] for chunk in first), default=0) + work
        recomputed = Chunk([0] * min(limit, longest), np.zeros((self.cache.layout.tables, longest), np.int64))
        super().prepare(self.pool, [fullest, [recomputed]])
        widest = max(self.steps, key=lambda shape: (shape.rows, shape.own_pages))
        largest = max(self.steps, key=lambda shape: shape.rows * (shape.own_pages + shape.prompt_pages))
        for shape in {widest, largest}:
            self.step(Batch(shape, self.policy.hardware.device, self.cache.layout))


class _AttentionBackward(TorchDispatchMode):
    """torch's own fake of this operator lacks an argument of the real one, and cannot be called."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is ATTENTION_BACKWARD:
            return *map(torch.empty_like, args[1:4]), None
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    quantize(torch.ones(64, 64))  # bitsandbytes builds its tables at first use, and keeps them: they must be real
    with FakeTensorMode(allow_non_fake_inputs=True), _AttentionBackward():
        yield


def count_step(config: Any, plan: Plan, hardware: Hardware, fake: bool = True, batches: int = 2) -> dict[str, int]:
    """Peak live bytes in each phase of a worst-case step on random weights, and what is held between phases.

    Repeats that cannot raise the peak are left out: most decode steps, and micro-batches after the first `batches`.
    """
    model, work, chosen = skeleton(config), plan.work, plan.choices

    def roll_out(prompts: int, params: SamplingParams, rollout: RolloutPlan) -> None:
        with torch.no_grad():
            decoder = ScriptedDecoder(policy, params, rollout)
            decoder.run(worst_requests(prompts, work.prompt_tokens))
            decoder.run_extremes()

    with fake_tensors() if fake else contextlib.nullcontext(), LiveBytes(hardware.device.type) as count:
        policy = assemble(model, hardware, work.lora, work.nf4, 0, chosen.host_embeddings, work.int8_head)
        optimizer = Optimizer(policy.adapter, 0.0, 1.0, chosen.host_optimizer)
        peaks = {"resident": count.live, "load": count.take_peak()}

        params = SamplingParams(work.group_size, work.new_tokens, (), top_p=0.9 if work.sorts else 1.0)
        roll_out(work.prompts, params, chosen.rollout)
        peaks |= {"rollout": count.take_peak(), "after rollout": count.live}

        samples = worst_samples(work.prompts, work.group_size, work.prompt_tokens, work.new_tokens)
        samples = [
            s
            for part in list(micro_batches(samples, chosen.update.micro_batch_tokens, work.spec.padding))[:batches]
            for s in part
        ]
        update_pass(policy, samples, Objective(beta=0.04 * work.reference_pass), 1.0, chosen.update)
        optimizer.step(1e-5, 1.0, 1.0)
        policy.adapter.drop_grad()
        del samples
        peaks |= {"update": count.take_peak(), "after update": count.live}

        if work.eval_rows:
            roll_out(chosen.evaluation.width, SamplingParams(1, work.new_tokens, (), 0.0), chosen.evaluation)
            peaks["eval"] = count.take_peak()
    return peaks


def update_pass(
    policy: Policy, samples: list[Sample], objective: Objective, temperature: float, plan: UpdatePlan, scale: float = 1
) -> torch.Tensor:
    """Runs the reference pass if the loss has one, and then the backward pass, with no engine. Returns the sums."""
    if objective.beta:
        samples = with_logp_ref(samples, compute_logprobs(policy, samples, temperature, plan, reference=True))
    return accumulate(policy, samples, objective, temperature, plan, scale)[0]


def worst_samples(prompts: int, group_size: int, prompt_tokens: int, new_tokens: int) -> list[Sample]:
    completion, requests = Trajectory.single_turn([0] * new_tokens), worst_requests(prompts, prompt_tokens)
    return [Sample.of(request.prompt, completion, 1.0, 1e-4) for request in requests for _ in range(group_size)]
