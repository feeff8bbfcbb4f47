"""Bytes that a recurrent mixer holds, with PyTorch's kernels. `b` is the size of an element in the compute dtype."""

from grpo_kernels.delta_rule import BLOCK_TOKENS, CHUNK
from grpo_lite.model.spec import Recurrence

FP32 = 4


def _values(mixer: Recurrence) -> int:
    return mixer.heads * mixer.value_size


def _projected(mixer: Recurrence) -> int:
    """Returns the elements per token of the mixer's projections."""
    return mixer.channels + _values(mixer) + 2 * mixer.heads if mixer.heads else 3 * mixer.channels


def _block(mixer: Recurrence, tokens: int, vectors: int, squares: int, states: int) -> int:
    """The delta rule's fp32 tensors: so many of a head's size, of a chunk's square, and states for each chunk."""
    per_head = vectors * max(mixer.key_size, mixer.value_size) + squares * CHUNK
    return min(tokens, BLOCK_TOKENS) * FP32 * (mixer.heads * per_head + states * mixer.matrix_elements // CHUNK)


def step_space(mixer: Recurrence, rows: int, b: int) -> int:
    window = mixer.width * mixer.channels * (b + FP32) + mixer.channels * FP32
    heads = 8 * FP32 * mixer.heads * max(mixer.key_size, mixer.value_size)
    return rows * (_projected(mixer) * b + window + heads)


def prefill_space(mixer: Recurrence, tokens: int, sequences: int, b: int) -> int:
    convolution = tokens * mixer.channels * (3 * b + 2 * FP32)
    padded = tokens + sequences * CHUNK
    rule = (tokens + padded) * mixer.channels * b + 3 * padded * _values(mixer) * b + _block(mixer, padded, 9, 5, 3)
    return (
        tokens * _projected(mixer) * b
        + max(convolution, rule if mixer.heads else 0)
        + 5 * sequences * mixer.state_bytes(b)
    )


def kept_per_token(mixer: Recurrence, b: int) -> int:
    if not mixer.heads:  # the projection, the convolution's result, and its product with the gate
        return 5 * mixer.channels * b
    # q, k and v before their activation and after; the gate, its activation, and both sides of that product.
    return (2 * mixer.channels + 4 * _values(mixer)) * b + FP32 * (6 * mixer.heads + mixer.matrix_elements // CHUNK)


def backward_space(mixer: Recurrence, tokens: int, b: int) -> int:
    convolution = tokens * mixer.channels * (3 * b + 2 * FP32)
    rule = tokens * (mixer.channels + _values(mixer)) * b + _block(mixer, tokens, 14, 9, 5)
    return max(convolution, rule if mixer.heads else 0)
