"""The sampler's pass through the model: every layer writes its keys and values to the cache, and attends from there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_kernels import Backend
from grpo_kernels.norm import add_and_norm
from grpo_kernels.rope import Slots, rope_and_store, store
from grpo_kernels.swiglu import swiglu
from grpo_lite.model.forks import History
from grpo_lite.model.fused_decoder import FusedDecoder, gate_and_up
from grpo_lite.model.mixers import Angles, Mixer, Norm, SelfAttention
from grpo_lite.model.policy import Policy
from grpo_lite.model.spec import Attention
from grpo_lite.rollout.cache import PagedCache
from grpo_lite.rollout.weights import DecodingWeights


@dataclass(frozen=True)
class CacheAccess:
    """Where a pass's N tokens go, and how they attend: `read(layer, q, attention)` -> [N,H,D]."""

    cache: PagedCache
    slots: Sequence[Slots]  # in each page table
    read: Callable[[int, Tensor, Attention], Tensor]
    history: History | None

    def target(self, layer: int) -> tuple[Tensor, Tensor, Slots]:
        return self.cache.keys[layer], self.cache.values[layer], self.slots[self.cache.table_of(layer)]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """Attends for transformers' modules, which have rotated `q` and `k` themselves."""
        dtype = self.cache.pages.dtype
        if attention.shares is None:
            store(k.to(dtype), v.to(dtype), *self.target(layer))
        return self.read(layer, q.to(dtype), attention)


def hidden_states(
    policy: Policy, weights: DecodingWeights, ids: Tensor, positions: Tensor, access: CacheAccess
) -> Tensor:
    """ids[N] -> [N,H]."""
    if policy.fused:
        return _fused_decoder(policy.fused, weights, ids, positions, access, policy.paths.decode_kernels)
    with weights.in_transformers_modules():
        return policy.hidden(ids, positions, access)


def _fused_decoder(
    own: FusedDecoder, weights: DecodingWeights, ids: Tensor, positions: Tensor, access: CacheAccess, backend: Backend
) -> Tensor:
    """Runs the decoder. With dequantised weights and Triton, Llama's layer is ten launches, four of them products."""
    project, hidden, update = weights.projections, own.stock.embed_tokens(ids), None
    angles = own.angles(positions, hidden.dtype)

    def add_then(norm: Norm, update: Tensor | None) -> Tensor:
        return add_and_norm(hidden, update, norm.weight, norm.epsilon, backend)

    for layer in own.layers:
        projected = project[layer.mixer.inputs[0]](add_then(layer.mixer_norm, update))
        update = project[layer.mixer.out].single(_mix(layer.mixer, projected, angles, access, backend))
        del projected  # or they would lie beside the next ones
        gate, up = gate_and_up(project[layer.gate_up[0]](add_then(layer.mlp_norm, update)))
        update = project[layer.down].single(swiglu(gate, up, backend))
        del gate, up
    return add_then(own.final_norm, update)


def _mix(mixer: Mixer, projected: Sequence[Tensor], angles: Angles, access: CacheAccess, backend: Backend) -> Tensor:
    if not isinstance(mixer, SelfAttention):
        assert access.history
        return mixer.recur(projected, access.history)
    q, k, v, gate = mixer.heads(projected)
    cos, sin = (
        (angles.cos, angles.sin) if mixer.rotates else (torch.ones_like(angles.cos), torch.zeros_like(angles.sin))
    )
    q = rope_and_store(q, k, v, cos, sin, *access.target(mixer.index), mixer.head_norms, backend)
    if angles.query_scale is not None:
        q *= angles.query_scale
    out = access.read(mixer.index, q, mixer.attention)
    return (out if gate is None else out.mul_(gate.sigmoid())).flatten(1)
