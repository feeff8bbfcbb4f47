"""Copies of the metrics for TensorBoard and Weights & Biases."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError, brief
from grpo_lite.recipe.schema import Recipe
from grpo_lite.recipe.sharing import shareable

log = logging.getLogger(__name__)

Send = Callable[[int, dict[str, float]], None]


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"train.log_to names {name}, which is not installed. Run `pip install {name}`.")


class Trackers(contextlib.ExitStack):
    """A tracker that fails is dropped with a warning: the run folder is the record."""

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, step: int) -> None:
        super().__init__()
        self.senders: dict[str, Send] = {}
        for name in recipe.train.log_to:
            try:
                opened = self._wandb(recipe, folder, run_id) if name == "wandb" else self._tensorboard(folder, step)
                self.senders[name] = opened
            except Exception as error:
                log.warning("Not logging to %s: %s", name, brief(error))

    def _tensorboard(self, folder: Path, step: int) -> Send:
        from torch.utils.tensorboard import SummaryWriter

        writer = self.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else None))

        def send(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        return send

    def _wandb(self, recipe: Recipe, folder: Path, run_id: str) -> Send:
        import wandb

        project = wandb.setup().settings.project or "grpo-lite"
        config = shareable(recipe)
        run = wandb.init(project=project, name=folder.name, id=run_id, resume="allow", dir=str(folder), config=config)
        self.callback(run.finish)
        run.define_metric("*", step_metric="step")  # its own step counter cannot go back after a resume
        return lambda step, values: run.log(values | {"step": step})

    def send(self, step: int, metrics: dict[str, Any], prefix: str = "") -> None:
        values = {prefix + name: value for name, value in metrics.items() if value is not None and name != "step"}
        for name, send in list(self.senders.items()):
            try:
                send(step, values)
            except Exception as error:
                log.warning("No longer logging to %s: %s", name, brief(error))
                del self.senders[name]
