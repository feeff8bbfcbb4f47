"""Decode attention straight from a paged KV cache, and its PyTorch backend. Not differentiable.

Each row has one new token. It reads its prompt's pages, which the rows of a group share, and then its own.
A layer's keys and values are `[pages, Hkv, page size, D]`: each page contiguous, and the pages of both the same whole
number of `page size * D` apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton
from grpo_kernels.matmul import matmul_fp32

GATHER_ELEMENTS = 2**22  # of keys or values, that the PyTorch backend copies out of the cache at once


@dataclass(frozen=True)
class PageTables:
    """Where N rows, which continue P prompts, find their keys in one step. All are contiguous int64.

    The PyTorch backend gives weight 0 to what lies past a length, so every page listed must hold finite numbers.
    """

    prompt_pages: Tensor  # [P, pages]
    own_pages: Tensor  # [N, pages]
    prompt: Tensor  # [N]: the row's line in `prompt_pages`
    prompt_length: Tensor  # [N]
    own_length: Tensor  # [N], the new token included
    members: Tensor  # [P, G]: the rows that continue each prompt, filled up with any row
    member: Tensor  # [N]: the row's column in `members`
    derived: dict[object, Tensor] = field(default_factory=dict)  # what the step's layers need not work out again


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: PageTables,
    scale: float,
    softcap: float | None = None,
    window: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """q[N,H,D] -> [N,H,Dv]. With a `window`, a row sees only that many of its latest tokens."""
    if use_triton(backend, q.device):
        with on_device_of(q):
            return triton_module("paged_attention").forward(q, keys, values, tables, scale, softcap, window)

    rows, key_heads, page_size = len(q), keys.shape[1], keys.shape[2]
    q = q.reshape(rows * key_heads, -1, q.shape[2])  # [row x key head, query heads per key head, D]
    by_prompt, by_row = _orders(tables, key_heads)

    # Queries travel to their prompt, so that its keys are read once and not once a row.
    def to_prompts(x: Tensor) -> Tensor:
        return x.index_select(0, by_prompt).view(len(tables.members) * key_heads, -1, x.shape[2])

    def to_rows(x: Tensor) -> Tensor:
        return x.view(-1, q.shape[1], x.shape[2]).index_select(0, by_row)

    prompt_q = to_prompts(q)
    parts = [to_rows(matmul_fp32(prompt_q, tile.mT)) for tile in _tiles(keys, tables, "prompt_pages")]
    parts += [matmul_fp32(q, tile.mT) for tile in _tiles(keys, tables, "own_pages")]
    scores = torch.cat(parts, dim=-1)
    del parts
    if softcap:
        scores, scale = scores.mul_(scale / softcap).tanh_(), softcap
    scores = torch.add(_mask(tables, page_size, window), scores.view(rows, -1, scores.shape[2]), alpha=scale)
    weights = scores.softmax(-1).to(q.dtype).view(*q.shape[:2], -1)
    prompt_span = tables.prompt_pages.shape[1] * page_size
    from_prompt = _weighted_sum(to_prompts(weights[..., :prompt_span]), _tiles(values, tables, "prompt_pages"))
    from_own = _weighted_sum(weights[..., prompt_span:], _tiles(values, tables, "own_pages"))
    return from_own.add_(to_rows(from_prompt)).to(q.dtype).view(rows, -1, values.shape[3])


def _tiles(cache: Tensor, tables: PageTables, name: str) -> Iterator[Tensor]:
    """Yields the pages of one table, a few columns at a time: [lines x Hkv, tokens, D] each."""
    table = getattr(tables, name)
    pages, heads, page_size, size = cache.shape
    # Seen as a matrix with one head of one page in each line, gathering is plain copying.
    line = page_size * size
    lines_per_page = cache.stride(0) // line
    matrix = cache.as_strided(((pages - 1) * lines_per_page + heads, line), (line, 1))
    columns = max(1, GATHER_ELEMENTS // (len(table) * heads * line))
    for at in range(0, table.shape[1], columns):
        if (key := (name, at, columns, heads, lines_per_page)) not in tables.derived:
            head = torch.arange(heads, device=table.device)[:, None]
            tables.derived[key] = (table[:, None, at : at + columns] * lines_per_page + head).flatten()
        yield matrix.index_select(0, tables.derived[key]).view(len(table) * heads, -1, size)


def _weighted_sum(weights: Tensor, tiles: Iterator[Tensor]) -> Tensor:
    total, at = None, 0
    for tile in tiles:
        part = matmul_fp32(weights[..., at : at + tile.shape[1]], tile)
        total = part if total is None else total.add_(part)
        at += tile.shape[1]
    assert total is not None
    return total


def _orders(tables: PageTables, heads: int) -> tuple[Tensor, Tensor]:
    """Returns line numbers from the order (row, head) to (prompt, head, member), and back."""
    if ("by prompt", heads) not in tables.derived:
        head, group_size = torch.arange(heads, device=tables.members.device), tables.members.shape[1]
        by_row = (tables.prompt[:, None] * heads + head) * group_size + tables.member[:, None]
        tables.derived["by prompt", heads] = (tables.members[:, None, :] * heads + head[:, None]).flatten()
        tables.derived["by row", heads] = by_row.flatten()
    return tables.derived["by prompt", heads], tables.derived["by row", heads]


def _mask(tables: PageTables, page_size: int, window: int | None) -> Tensor:
    """[N, 1, prompt span + own span]: 0 where a row may look, -inf elsewhere."""
    if ("mask", window) not in tables.derived:
        device, prompt_length, newest = (
            tables.prompt.device,
            tables.prompt_length[:, None],
            tables.own_length[:, None] - 1,
        )
        in_prompt = torch.arange(tables.prompt_pages.shape[1] * page_size, device=device)
        in_own = torch.arange(tables.own_pages.shape[1] * page_size, device=device)
        to_prompt = torch.where(in_prompt < prompt_length, prompt_length + newest - in_prompt, -1)
        distance = torch.cat((to_prompt, newest - in_own), dim=-1)[:, None]
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        tables.derived["mask", window] = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
    return tables.derived["mask", window]
