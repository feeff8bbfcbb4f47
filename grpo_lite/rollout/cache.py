"""The KV cache: one block of memory, cut into pages.

Most models have one page table for each sequence. Where many layers have a sliding window, those get
tables of their own, in which a completion's pages are a ring: tokens that have left the window are written over.
"""

import functools
import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from grpo_lite.model.spec import Attention, Layer, ModelSpec

PAGE = 16  # tokens
ZERO_PAGE = 0  # fills up page tables, and is never written
IDLE_PAGE = 1  # takes the writes of rows that only fill up a batch
RESERVED_PAGES = 2
RING_SLACK = 128  # tokens that a ring holds beyond the window, so that so many can be written before any is read


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class PageLayout:
    """A sequence's pages are one list, in the order of its tokens, and within 16 tokens in the order of the tables."""

    page_elements: int = 0
    whole_tables: int = 1  # 0 or 1
    ring_tables: int = 0
    ring_pages: int = 0  # in each of them
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by layer: its table, and where in a page

    @property
    def tables(self) -> int:
        return self.whole_tables + self.ring_tables

    def prompt_pages(self, tokens: int) -> int:
        return self.tables * pages_for(tokens)

    def own_pages(self, tokens: int) -> int:
        """Returns the pages that a completion of so many tokens needs."""
        return self.whole_tables * pages_for(tokens) + self.ring_tables * min(pages_for(tokens), self.ring_pages)

    def prompt_tables(self, pages: Sequence[int]) -> np.ndarray:
        """Returns a prompt's page tables: [tables, columns]."""
        return np.array(pages, np.int64).reshape(-1, self.tables).T

    def own_tables(self, pages: Sequence[int], columns: int) -> np.ndarray:
        """Returns a completion's page tables, filled up with `ZERO_PAGE`: [tables, columns]."""
        tables = np.full((self.tables, columns), ZERO_PAGE, np.int64)
        in_all = len(pages) if not self.ring_tables else min(len(pages), self.tables * self.ring_pages)
        first = self.prompt_tables(pages[:in_all])[:, :columns]
        tables[:, : first.shape[1]] = first
        if self.ring_tables and first.shape[1] == self.ring_pages:
            tables[self.whole_tables :] = first[self.whole_tables :, np.arange(columns) % self.ring_pages]
            later = pages[in_all:][: columns - self.ring_pages]
            tables[0, self.ring_pages : self.ring_pages + len(later)] = later
        return tables


def layout_of(spec: ModelSpec) -> PageLayout:
    return _layout(spec.layers)


@functools.lru_cache(maxsize=16)
def _layout(layers: tuple[Layer, ...]) -> PageLayout:
    attentions = {at: layer.mixer for at, layer in enumerate(layers) if isinstance(layer.mixer, Attention)}
    sizes = {at: PAGE * mixer.state_per_token for at, mixer in attentions.items() if mixer.shares is None}
    whole, sliding = ([at for at in sizes if bool(attentions[at].window) == slides] for slides in (False, True))

    # All pages are of one size, so the sliding layers go into as many tables as it takes.
    room = sum(sizes[at] for at in whole or sliding)
    rings: list[list[int]] = []
    for at in sliding:
        if not rings or sum(sizes[other] for other in (*rings[-1], at)) > room:
            rings.append([])
        rings[-1].append(at)
    tables = [whole, *rings] if whole else rings
    size = max((sum(sizes[at] for at in table) for table in tables), default=0)
    if size * len(tables) > 1.25 * sum(sizes.values()):  # more would be wasted than saved
        tables, rings, size = [list(sizes)], [], sum(sizes.values())

    places = {
        at: (number, sum(sizes[earlier] for earlier in table if earlier < at))
        for number, table in enumerate(tables)
        for at in table
    }
    places |= {at: places[mixer.shares] for at, mixer in attentions.items() if mixer.shares is not None}
    # Rounded up to whole heads of any layer, which `paged_attention` needs.
    head = PAGE * math.lcm(*(width for mixer in attentions.values() for width in (mixer.head_size, mixer.value_size)))
    window = max((mixer.window or 0 for mixer in attentions.values()), default=0)
    return PageLayout(
        -(-size // head) * head, len(tables) - len(rings), len(rings), pages_for(window + RING_SLACK), places
    )


def cache_bytes_for(spec: ModelSpec, itemsize: int, lengths: Iterable[int], completions: Iterable[int] = ()) -> int:
    """Returns the size of a KV cache that holds prompts of these `lengths` and `completions` of those, all at once."""
    layout = layout_of(spec)
    pages = sum(map(layout.prompt_pages, lengths)) + sum(map(layout.own_pages, completions))
    return (RESERVED_PAGES + pages) * layout.page_elements * itemsize


def trial_cache_bytes(spec: ModelSpec, itemsize: int) -> int:
    """Returns the size for the start-up checks: room for their completions, and for about one dequantised layer."""
    return cache_bytes_for(spec, itemsize, [32] * 6) + itemsize * sum(spec.linear_sizes) // len(spec.layers)


class PagedCache:
    """The KV cache's memory as each attention layer's keys and values, [pages, Hkv, PAGE, D]."""

    def __init__(self, spec: ModelSpec, memory: Tensor) -> None:
        self.layout = layout_of(spec)
        size = self.layout.page_elements
        self.pages = memory[: len(memory) // size * size].view(-1, size)
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        for layer, (_, at) in self.layout.places.items():
            attention = spec.attention(layer)
            for views, head_size in ((self.keys, attention.head_size), (self.values, attention.value_size)):
                shape = attention.key_heads, PAGE, head_size
                views[layer] = self.pages[:, at : at + math.prod(shape)].unflatten(1, shape)
                at += math.prod(shape)

    def table_of(self, layer: int) -> int:
        return self.layout.places[layer][0]

    def clear(self, pages: Sequence[int]) -> None:
        """Zeroes the pages. Unused places get weight 0, and 0 times a leftover NaN would not be 0."""
        if pages:
            self.pages.index_fill_(0, torch.tensor(pages).to(self.pages.device), 0)


class PagePool:
    """Which pages are free. It begins with the first `size` of the KV cache's `limit` pages, and can grow."""

    def __init__(self, size: int, limit: int) -> None:
        self.size, self.limit = min(size, limit), limit
        self.free = list(range(RESERVED_PAGES, self.size))
        self.fresh = list(range(RESERVED_PAGES))  # handed out, and not yet cleared

    @property
    def available(self) -> int:
        return len(self.free) + self.limit - self.size

    def take(self, count: int) -> list[int]:
        """Takes some of the `available` pages.

        The pool grows by doubling, since each growth changes the decode graph.
        """
        assert count <= self.available
        while len(self.free) < count:
            larger = min(2 * self.size, self.limit)
            self.free += range(self.size, larger)
            self.size = larger
        pages = [heapq.heappop(self.free) for _ in range(count)]
        self.fresh += pages
        return pages

    def give_back(self, pages: Sequence[int]) -> None:
        for page in pages:
            heapq.heappush(self.free, page)

    def take_fresh(self) -> list[int]:
        fresh, self.fresh = self.fresh, []
        return fresh
