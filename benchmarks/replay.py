"""A run's start and its worst-case steps on a pretended GPU, with every allocation going through `allocator.py`.

The real engine runs on the meta device. Only values are made up: what it reads back is 0 or 1, so every check passes.
"""

import contextlib
import dataclasses
import gc
import random
import weakref
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks.allocator import MB, CachingAllocator
from benchmarks.count import ATTENTION_BACKWARD, STOP, LiveBytes, worst_samples
from grpo_lite.base.hardware import Hardware
from grpo_lite.doctor.benchmark import worst_requests
from grpo_lite.engine.forward_backward import micro_batches
from grpo_lite.engine.startup import start_engine
from grpo_lite.engine.training_sample import Sample
from grpo_lite.model.linear import quantize
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective
from grpo_lite.planner.plan import Plan
from grpo_lite.rollout import graphs
from grpo_lite.rollout.batch import Batch
from grpo_lite.rollout.trajectory import SamplingParams, Trajectory

aten = torch.ops.aten
CUBLAS_WORKSPACE = 32 * MB  # at most; one for the forward pass, one for the backward pass and one for captures


class ShapesOnly(TorchDispatchMode):
    """Remembers each operator's result shapes, which is many times faster than working them out again."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        to_host = kwargs.get("device") == torch.device("cpu")
        if func.is_view and not to_host:
            return func(*args, **kwargs)
        flat = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list | tuple) else (arg,))]
        if func is aten.normal_.default:  # a table in host memory then takes none
            return args[0]
        if not any(isinstance(x, torch.Tensor) and x.is_meta for x in flat):
            return func(*args, **kwargs)
        if func._schema.is_mutable and not func._schema.returns:
            return None
        if func._schema.is_mutable:
            return kwargs.get("out", kwargs.get("grad_input", args[0]))
        if func in (aten._local_scalar_dense.default, aten.item.default):
            return 0.0 if args[0].is_floating_point() else 1
        if func in (aten.allclose.default, aten.equal.default):
            return True
        if func is ATTENTION_BACKWARD:
            return *map(torch.empty_like, args[1:4]), None
        if to_host:
            one = torch.ones((), dtype=kwargs.get("dtype") or args[0].dtype).expand(args[0].shape)
            return one if one.ndim > 1 and one.numel() > 2**16 else one.clone()
        key = (
            func,
            *kwargs,
            *((x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else (type(x), x) for x in flat),
        )
        if key not in self.known:
            result = func(*args, **kwargs)
            if func is aten._unsafe_view.default:
                return result
            self.known[key] = tree_map(lambda x: Layout.of(x) if isinstance(x, torch.Tensor) else x, result)
        if isinstance(known := self.known[key], Layout):
            return known.make()
        return tree_map(lambda x: x.make() if isinstance(x, Layout) else x, known)


@dataclass(frozen=True)
class Layout:
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def make(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


@dataclass(frozen=True)
class Replay:
    tensors: dict[str, int]  # the peak of live bytes, by phase
    segments: int  # that the allocator needed at its worst
    cap: int


def replay(config: Any, plan: Plan, dtype: torch.dtype = torch.bfloat16) -> Replay:
    """Raises `OutOfSegments` where a GPU would run out of memory."""
    allocator, work = CachingAllocator(cap=plan.budget - plan.context), plan.work

    class PretendedGpu(Hardware):
        def release(self, collect: bool = False) -> None:
            if collect:
                gc.collect()
            allocator.empty_cache()

        def enforce(self, budget: int, planned: int) -> None: ...

    class GraphRecorder:
        def __init__(self) -> None:
            self.pool = object()
            allocator.graph_pools.add(self.pool)
            weakref.finalize(self, allocator.graph_pools.discard, self.pool)

        def warm_up(self, step: graphs.Step) -> None:
            with mock.patch.object(allocator, "stream", "side"):
                step()

        def capture(self, step: graphs.Step) -> graphs.Step:
            allocator.empty_cache()
            with mock.patch.multiple(allocator, stream="side", capturing=self.pool):
                step()
            return lambda: None

    steps_left = 0

    def read(batch: Batch, rows: int, steps: int) -> tuple[list, list]:
        """Nothing stops until the oldest completions have reached the cap and the next have been recomputed."""
        nonlocal steps_left
        steps_left -= steps
        return [[0 if steps_left > 0 else STOP] * steps] * rows, [[0.0] * steps] * rows

    def roll_out(prompts: int, params: SamplingParams, phase: Any) -> None:
        nonlocal steps_left
        steps_left = work.new_tokens + 16
        engine.sample(worst_requests(prompts, work.prompt_tokens), params, phase)

    def update(samples: list) -> None:
        batches = list(micro_batches(samples, plan.choices.update.micro_batch_tokens, work.spec.padding))
        samples = [sample for batch in batches[:2] for sample in batch]
        if work.reference_pass:
            samples = engine.with_reference(samples, 1.0)
        engine.forward_backward(samples, Objective(beta=0.04 * work.reference_pass), 1.0)
        engine.optimizer.step(1e-5, 1.0, 1.0)

    def note(phase: str) -> None:
        tensors[phase] = max(tensors.get(phase, 0), count.take_peak())

    quantize(torch.ones(64, 64))
    model, tensors, rng = skeleton(config), {}, random.Random(0)
    params = SamplingParams(work.group_size, work.new_tokens, (STOP,), top_p=0.9 if work.sorts else 1.0)
    for _ in range(3):
        allocator.allocate(CUBLAS_WORKSPACE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs, "GraphRecorder", GraphRecorder))
        stack.enter_context(mock.patch.object(Batch, "read", read))
        stack.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))  # it refuses `meta`
        stack.enter_context(ShapesOnly())
        count = stack.enter_context(LiveBytes("meta", allocator))
        gpu = PretendedGpu(torch.device("meta"), dtype, graphs=work.paths.graphs)
        engine, started = start_engine(model, gpu, plan, list(range(5, 29)), params)
        assert started.choices == plan.choices
        note("load")
        for step in range(2):
            if work.eval_rows and step == 0:
                roll_out(
                    plan.choices.evaluation.width,
                    dataclasses.replace(
                        params, group_size=1, max_new_tokens=work.evaluation.new_tokens, temperature=0.0
                    ),
                    "evaluation",
                )
                note("eval")
            engine.policy.adapter.drop_grad()
            count.take_peak()
            roll_out(min(work.prompts, 2 * plan.choices.rollout.prompts), params, "rollout")
            note("rollout")
            samples = worst_samples(min(work.prompts, 8), work.group_size, work.prompt_tokens, work.new_tokens)
            if step:  # uneven lengths fragment more
                completions = (Trajectory.single_turn([0] * rng.randint(1, work.new_tokens)) for _ in samples)
                samples = [Sample.of(x.prompt, completion, 1.0, 1e-4) for x, completion in zip(samples, completions)]
            update(samples)
            del samples
            note("update")
        assert engine.choices == plan.choices and not engine.sampler.graph_checks.failed
    return Replay(tensors, allocator.needed, allocator.cap)
