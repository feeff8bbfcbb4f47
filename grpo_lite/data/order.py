"""The order in which training meets its rows. It depends on the seed alone."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


@functools.lru_cache(maxsize=32)
def shuffled(size: int, *seed: int) -> list[int]:
    """Returns the numbers below `size`, shuffled by a hash, which no library's next version can change."""
    return sorted(range(size), key=lambda at: hashlib.blake2b(repr((*seed, at)).encode(), digest_size=8).digest())


class UniformOrder(Generic[T]):
    """An endless sequence that takes from each source in proportion to its weight.

    Within a source, every row comes once before any comes again, and each such pass is shuffled anew.
    """

    def __init__(self, sources: Mapping[str, Sequence[T]], weights: Mapping[str, float], seed: int) -> None:
        self.sources, self.weights, self.seed = sources, weights, seed
        self.counts = dict.fromkeys(sources, 0)
        self.turns: list[tuple[str, int]] = []  # for each position: its source, and how many that gave before

    def take(self, position: int, count: int) -> list[T]:
        while len(self.turns) < position + count:
            furthest_behind = min(self.counts, key=lambda label: (self.counts[label] + 0.5) / self.weights[label])
            self.turns.append((furthest_behind, self.counts[furthest_behind]))
            self.counts[furthest_behind] += 1
        return [self._row(label, at) for label, at in self.turns[position : position + count]]

    def _row(self, label: str, at: int) -> T:
        rows = self.sources[label]
        epoch, place = divmod(at, len(rows))
        return rows[shuffled(len(rows), self.seed, epoch)[place]]
