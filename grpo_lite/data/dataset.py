"""A recipe's training and held-out examples: splitting the rows, and tokenising them."""

import contextlib
import functools
import gc
import hashlib
import itertools
import json
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from grpo_lite.base.errors import InputError
from grpo_lite.base.progress import with_progress
from grpo_lite.data.order import UniformOrder, shuffled
from grpo_lite.data.prompts import Prompter, opened_thinking
from grpo_lite.data.records import plain_name
from grpo_lite.data.rows import Needs, Row, read_rows, report
from grpo_lite.recipe.schema import Data, Source, sources_of

log = logging.getLogger(__name__)

BATCH = 4000  # rows that are rendered and tokenised at once


@dataclass(slots=True)
class Example:
    row: Row
    tokens: Sequence[int]
    opening: str  # see `opened_thinking`

    @property
    def id(self) -> str:
        return self.row.id


@dataclass(frozen=True)
class Splits:
    """The sources' names and rows, before any model is involved."""

    train: tuple[str, list[Row]]
    eval: tuple[str, list[Row]] | None
    weights: dict[str, float] = field(default_factory=dict)  # by the training sources' labels, if any has one

    @property
    def rows(self) -> list[Row]:
        return [*self.train[1], *(self.eval[1] if self.eval else ())]


def tell_apart_by_columns(train: Sequence[Row], rows: Sequence[Row]) -> None:
    """Tells rows apart by their columns if they mostly say the same, as in a game of "Guess my number"."""
    if 2 * len({row.prompt_text for row in train}) <= len(train):
        for row in rows:
            row.by_columns = True


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    chosen: list[Example]  # to be held out; `eval` has those of them that training does not see
    seen: frozenset[str] = frozenset()  # ids of rows that must not count as held out
    weights: dict[str, float] = field(default_factory=dict)

    @functools.cached_property
    def eval(self) -> list[Example]:
        return [example for example in self.chosen if example.id not in self.seen]

    @functools.cached_property
    def sources(self) -> dict[str, list[Example]]:
        return by_source(self.train)

    def order(self, seed: int) -> UniformOrder[Example]:
        """Without weights, the rows of all sources are shuffled together."""
        if self.weights:
            return UniformOrder(self.sources, self.weights, seed)
        return UniformOrder({"": self.train}, {"": 1.0}, seed)

    def fingerprints(self) -> dict[str, str]:
        return {
            "training": fingerprint(self.train),
            "held-out": fingerprint(self.chosen),
            "columns": _columns_fingerprint([*self.train, *self.chosen]),
        } | ({"mix": json.dumps([self.weights[label] for label in self.sources])} if self.weights else {})


def by_source(examples: Iterable[Example]) -> dict[str, list[Example]]:
    sources: dict[str, list[Example]] = {}
    for example in examples:
        sources.setdefault(example.row.source, []).append(example)
    return sources


def fingerprint(examples: Iterable[Example]) -> str:
    """Hashes what the model and the rewards see, so that a file may move or be saved another way."""
    digest = hashlib.sha256()
    for example in examples:
        cells = sorted({str(value) for value in example.row.columns.values()})
        digest.update(json.dumps([list(example.tokens), example.row.answer, cells]).encode())
    return digest.hexdigest()


def _columns_fingerprint(examples: Iterable[Example]) -> str:
    """Hashes which value stands under which name. `fingerprint` leaves that out, and stored runs fix its form."""
    digest = hashlib.sha256()
    for example in examples:
        cells = {plain_name(name): str(value) for name, value in example.row.columns.items()}
        digest.update(json.dumps(cells, sort_keys=True).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses garbage collection.

    Python would search the rows for cycles again and again while they are being made, and they have none.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _labels(sources: Sequence[Source]) -> list[str]:
    """Returns a short label for each source, with no folder of this machine in it. A single source needs none."""
    labels: list[str] = []
    for source in sources if len(sources) > 1 else ():
        name = source.task or source.hub or Path(source.path or "rows").name
        name += f" ({detail})" if (detail := source.sheet or source.name) else ""
        labels.append(name if name not in labels else f"{name} #{len(labels) + 1}")
    return labels or [""]


@_without_collection()
def read_splits(data: Data, needs: Needs, eval_limit: int) -> Splits:
    def read(sources: list[Source]) -> tuple[str, list[Row]]:
        parts = [read_rows(source, data, needs, label) for source, label in zip(sources, _labels(sources))]
        return ", ".join(name for name, _ in parts), [row for _, rows in parts for row in rows]

    train = sources_of(data.train)
    mixed = len(train) > 1 and any(source.weight for source in train)
    weights = {label: source.weight or 1.0 for source, label in zip(train, _labels(train)) if mixed}
    return Splits(read(train), read(sources_of(data.eval)) if data.eval and eval_limit else None, weights)


def _fair_shares(sizes: Sequence[int], total: int) -> list[int]:
    """Divides `total` as evenly as the sizes allow."""
    shares = [0] * len(sizes)
    for done, at in enumerate(sorted(range(len(sizes)), key=lambda at: sizes[at])):
        shares[at] = min(sizes[at], (total - sum(shares)) // (len(sizes) - done))
    return shares


@_without_collection()
def build_dataset(splits: Splits, prompter: Prompter, eval_limit: int) -> Dataset:
    source, rows = splits.train
    train = _tokenise(source, rows, prompter)
    if splits.eval:
        source, rows = splits.eval
        parts = [list(part) for _, part in itertools.groupby(rows, key=lambda row: row.source)]
        shares = _fair_shares([len(part) for part in parts], eval_limit)
        rows = [part[at] for part, share in zip(parts, shares) for at in sorted(shuffled(len(part))[:share])]
        held_out = _tokenise(source, rows, prompter)
        seen = frozenset(example.id for example in train)
        if overlap := [example.row.where for example in held_out if example.id in seen]:
            log.warning(
                "%d of %d evaluation rows also occur in training (%s, first at %s), so they are not evaluated.%s",
                *(len(overlap), len(held_out), source, overlap[0]),
                " That leaves none: without data.eval, a fifth of the data is held out."
                if len(overlap) == len(held_out)
                else "",
            )
        return Dataset(train, held_out, seen, splits.weights)
    if not eval_limit:
        return Dataset(train, [], weights=splits.weights)
    # By prompt, so that no copy of a held-out question stays in training.
    ids = [example.id for example in train]
    distinct = dict(zip(ids, train))
    if len(distinct) < 2:
        raise InputError(f"{source} has one distinct prompt, so none can be held out. Add rows, or set eval.limit=0.")
    keys: dict[str, list[str]] = {}
    for key, example in distinct.items():
        keys.setdefault(example.row.source, []).append(key)
    fifths = [max(len(part) > 1, len(part) // 5) for part in keys.values()]
    chosen = {
        part[at]
        for part, share in zip(keys.values(), _fair_shares(fifths, eval_limit))
        for at in shuffled(len(part))[:share]
    }
    kept = [example for example, key in zip(train, ids) if key not in chosen]
    return Dataset(kept, [example for key, example in distinct.items() if key in chosen], weights=splits.weights)


def unseen_examples(splits: Splits, dataset: Dataset, prompter: Prompter, seen: Set[str], count: int) -> list[Example]:
    """Returns up to `count` with ids outside `seen`: the dataset's own held-out rows first, then others from their
    source.
    """
    found = [example for example in dataset.eval if example.id not in seen][:count]
    if len(found) < count:
        others = _tokenise(*splits.eval, prompter) if splits.eval else dataset.train
        taken = {*seen, *(example.id for example in found)}
        for example in (others[at] for at in shuffled(len(others))):
            if len(found) < count and example.id not in taken:
                found.append(example)
                taken.add(example.id)
    return found


def _tokenise(source: str, rows: list[Row], prompter: Prompter) -> list[Example]:
    examples: list[Example] = []
    problems: list[str] = []
    limit = prompter.data.max_prompt_tokens

    def where(row: Row) -> str:
        return f"{row.source}, {row.where}" if row.source else row.where

    def render(batch: list[Row]) -> list[tuple[Row, str]]:
        rendered = []
        for row in batch:
            try:
                rendered.append((row, prompter.render_row(row)))
            except InputError as error:
                problems.append(f"{where(row)}: {error}")
        return rendered

    def tokenise(rendered: list[tuple[Row, str]]) -> None:
        for (row, text), tokens in zip(rendered, prompter.encode([text for _, text in rendered]) if rendered else ()):
            if 0 < len(tokens) <= limit:
                examples.append(Example(row, array("i", tokens), opened_thinking(text)))
            else:
                problems.append(
                    f"{where(row)}: the prompt is {len(tokens):,} tokens with its template, "
                    f"and data.max_prompt_tokens is {limit}"
                )

    with ThreadPoolExecutor(1) as pool:  # the tokenizer works on one batch while Python renders the next
        busy = pool.submit(tokenise, [])
        for start in with_progress(range(0, len(rows), BATCH), f"Tokenising {source}", len(rows), BATCH):
            rendered = render(rows[start : start + BATCH])
            busy.result()
            busy = pool.submit(tokenise, rendered)
        busy.result()
    report(source, problems, prompter.data, len(examples))
    return examples
