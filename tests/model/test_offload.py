"""Activations on their way to CPU RAM and back."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_lite.base.choices import UpdatePlan
from grpo_lite.model import offload

pytestmark = pytest.mark.gpu


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.non_blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            self.non_blocking.append(args[2:] == (True,))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", [(0,), (), (3, 5), (7, 100)], ids=str)
def test_a_tensor_comes_back_whole_from_pinned_blocks_of_one_size_without_a_wait(shape, monkeypatch):
    monkeypatch.setattr(offload, "BLOCK_BYTES", 256)
    tensor = torch.randn(shape, device=tiny.DEVICE).half()
    with Copies() as copies:
        saved = offload.Offloaded(tensor)
        restored = saved.restore()
    assert restored.equal(tensor) and copies.non_blocking == [True] * 2 * -(-tensor.nbytes // 256)
    assert all(x.is_cpu and x.is_pinned() == tiny.ON_GPU and x.untyped_storage().nbytes() == 256 for x in saved.blocks)


@pytest.mark.parametrize("mlp_chunk", [0, 2])
def test_what_is_offloaded_is_the_layers_inputs(mlp_chunk, monkeypatch):
    policy, moved, begin = tiny.policy(), [], offload.Offloaded.__init__
    monkeypatch.setattr(offload.Offloaded, "__init__", lambda self, x: moved.append(x.numel()) or begin(self, x))
    policy.logprobs([([5, 6, 7], [[8, 9, 10]])], 1.0, UpdatePlan(0, 8, 2, True, mlp_chunk))
    assert [size for size in moved if size] == [5 * 64] * 2
