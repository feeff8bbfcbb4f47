"""Which demonstrations a run of format 3 trained on. It left out fewer spellings of its held-out questions."""

import itertools
from collections.abc import Sequence

from grpo_lite.data.dataset import Example
from grpo_lite.data.messages import Messages
from grpo_lite.data.rows import Row


def demonstrations_kept(
    found: Sequence[tuple[Row, Messages]], held_out: Sequence[Example], rows: Sequence[Row]
) -> list[int]:
    """Given each demonstration's prompt and later turns, returns the places of those that were kept."""
    ids = {example.id for example in held_out}
    asked = {_said(row)[-1] for row in rows if row.id in ids}
    return [at for at, (row, turns) in enumerate(found) if row.id not in ids and asked.isdisjoint(_said(row, turns))]


def _said(row: Row, later: Sequence[dict] = ()) -> list[str]:
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    first, *others = ([x["content"] for x in part if x["role"] == "user"] for part in (messages, *([x] for x in later)))
    return [" ".join(" ".join(texts).casefold().split()) + row.task for texts in itertools.accumulate([first, *others])]
