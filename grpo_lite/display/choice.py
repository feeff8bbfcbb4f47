"""The display that suits where the program runs."""

import contextlib

from grpo_lite.display.output import err, in_notebook, out
from grpo_lite.training.watcher import Watcher


def open_display(shown: bool = True, owns_stdout: bool = False) -> contextlib.AbstractContextManager[Watcher]:
    """Returns the display for a notebook, a terminal or a log file.

    A program that calls us may print data of its own, so its standard output is left alone.
    """
    from grpo_lite.display import notebook, terminal, training  # they import torch

    if not shown:
        return contextlib.nullcontext(Watcher())
    display: training.Display
    if in_notebook():
        display = notebook.NotebookDisplay()
    else:
        display = terminal.TerminalDisplay() if err.is_terminal and not err.is_dumb_terminal else training.Display()
    if owns_stdout or in_notebook():
        display.results = out
    return display
