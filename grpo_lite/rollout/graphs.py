"""Replaying the decode step as a CUDA graph: a small model on a GPU is bound by kernel launches."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_lite.base.errors import brief
from grpo_lite.base.fallbacks import fall_back
from grpo_lite.base.hardware import is_out_of_memory

Step = Callable[[], None]


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Returns the one side stream of the process, since cuBLAS keeps a workspace for every stream it has seen.

    Destroying a graph can free that workspace (pytorch/pytorch#193402), so only one decoder's may live at a time.
    """
    return torch.cuda.Stream(device)


class GraphRecorder:
    """The calls into CUDA. Its graphs share one pool of memory: they run in turn, and leave no result there."""

    def __init__(self) -> None:
        self.stream, self.pool = _side_stream(torch.cuda.current_device()), torch.cuda.graph_pool_handle()

    def warm_up(self, step: Step) -> None:
        """Runs `step` where it will be captured, so that kernels are compiled and workspaces made beforehand."""
        main, debug_mode = torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            try:
                # A model that syncs (some position encodings, expert routing) should fail here, not in mid-capture.
                torch.cuda.set_sync_debug_mode("error")
                step()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
                main.wait_stream(self.stream)

    def capture(self, step: Step) -> Step:
        """Records `step` without running it. Returns its replay."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context gives the caller its stream back, which a failed capture does not.
            # thread_local: NCCL's watchdog thread may touch CUDA meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
            ):
                step()
        except BaseException:
            self._end_failed_capture()
            raise
        return graph.replay

    def _end_failed_capture(self) -> None:
        """Before torch 2.13, the allocator may still think that it is capturing, and then never frees its cache.

        See pytorch/pytorch#180395. If torch has ended the capture itself, the first call raises and nothing is done.
        """
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(device, self.pool)
            torch._C._cuda_releasePool(device, self.pool)


@dataclass
class GraphChecks:
    """What a run has learned about its graphs. It outlives them."""

    passed: set[Hashable] = field(default_factory=set)
    failed: bool = False


class Graphs:
    """The graphs of one decoder, valid for as long as its tensors live."""

    def __init__(self, checks: GraphChecks) -> None:
        self.checks = checks
        self.replays: dict[Hashable, Step] = {}

    @functools.cached_property
    def recorder(self) -> GraphRecorder:
        return GraphRecorder()

    def replay_of(self, step: Step, state: Sequence[Tensor], key: Hashable, results: Sequence[Tensor] = ()) -> Step:
        """Steps with equal keys launch the same kernels. If a graph fails, this returns `step` and says why.

        `results` are the parts of `state` that a graph must get right; by default, all of it.
        """
        try:
            if key not in self.replays:
                checked = key in self.checks.passed
                self.replays[key] = (
                    self.recorder.capture(step) if checked else self._capture_and_check(step, state, results or state)
                )
                self.checks.passed.add(key)
            return self.replays[key]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fall_back(f"Decoding without CUDA graphs, which is slower: {brief(error, 150)}")
            self.checks.failed = True
            return step

    def _capture_and_check(self, step: Step, state: Sequence[Tensor], results: Sequence[Tensor]) -> Step:
        before = [tensor.clone() for tensor in state]

        def rewind() -> None:
            for tensor, saved in zip(state, before):
                tensor.copy_(saved)

        try:
            self.recorder.warm_up(step)
            expected = [tensor.clone() for tensor in results]
            rewind()
            replay = self.recorder.capture(step)
            replay()
            for got, want in zip(results, expected):
                if not torch.allclose(got.double(), want.double(), rtol=0, atol=1e-2, equal_nan=True):
                    raise RuntimeError("a graph's result differs from the eager step")
            return replay
        finally:
            rewind()
