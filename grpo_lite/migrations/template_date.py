"""Finding the day on which a run of format 1 began, where its chat template prints the date.

It stored no date. But its fingerprints cover the rendered prompts, so the right day is the one that reproduces them.
"""

import dataclasses
import time
from datetime import timedelta
from typing import Any

from grpo_lite.data.dataset import Dataset, fingerprint
from grpo_lite.data.prompts import Prompter

DAYS = 10 * 366
SECONDS = 120


def with_the_runs_date(info: dict[str, Any], prompter: Prompter, dataset: Dataset) -> Prompter | None:
    """Returns None if the run stored its date, if the template prints none, or if no day fits the data."""
    if "date" in info or not prompter.chats or "strftime_now" not in str(prompter.tokenizer.chat_template):
        return None
    name, examples = ("held-out", dataset.chosen) if dataset.chosen else ("training", dataset.train)
    expected, deadline = info["data"][name], time.monotonic() + SECONDS
    for back in range(-1, DAYS):  # a day ahead allows for time zones
        day = prompter.now - timedelta(days=back)
        dated = dataclasses.replace(prompter, now=day)
        rows = dated.encode([dated.render_row(example.row) for example in examples])
        if fingerprint(dataclasses.replace(x, tokens=tokens) for x, tokens in zip(examples, rows)) == expected:
            return dated
        if time.monotonic() > deadline:
            break
    return None
