"""The display that suits where the program runs."""

import contextlib

from grpo_lite.display.output import err, in_notebook
from grpo_lite.run.watcher import Watcher


def open_display(shown: bool = True) -> contextlib.AbstractContextManager[Watcher]:
    from grpo_lite.display import notebook, terminal, training  # they import torch

    if not shown:
        return contextlib.nullcontext(Watcher())
    if in_notebook():
        return notebook.NotebookDisplay()
    return terminal.TerminalDisplay() if err.is_terminal and not err.is_dumb_terminal else training.Display()
