"""Trains into `killed`, with SIGKILL at 20 random moments. Forks, so that torch is imported once."""

import contextlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import bitsandbytes  # noqa: F401
import peft  # noqa: F401

from grpo_lite import load_recipe, train
from grpo_lite.api.training import run_training
from grpo_lite.training.watcher import Watcher

recipe, rng, inside_a_save = load_recipe("recipe.yaml", sys.argv[1:]), random.Random(0), 0


class Announcer(Watcher):
    def started(self, *_):
        os.write(write_end, b"x")


def saving():
    return any(Path("killed").glob("checkpoints/.step-*.partial"))


for kill in range(20):
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        try:
            run_training(recipe, "killed", True, None, lambda: contextlib.nullcontext(Announcer()))
        finally:
            os._exit(1)
    os.close(write_end)
    if kill % 5:  # the others fall during start-up
        assert os.read(read_end, 1), "the run did not resume"
    time.sleep(rng.uniform(0, 0.25))
    while kill % 2 and kill % 5 and not saving():
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the run ended early"
    os.kill(child, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), "the run ended early"
    inside_a_save += bool(kill % 5) and saving()
train(recipe, "killed", resume=True)
print(json.dumps({"inside_a_save": inside_a_save}))
