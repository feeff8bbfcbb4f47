"""A run folder under a random sequence of training, killing, damage, evaluating and exporting.

After every command: no figure is other than its label says, and nothing that the command did not write is gone.
"""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import tiny

from grpo_lite.base.errors import InputError
from grpo_lite.cli import app
from grpo_lite.engine.engine import Engine
from grpo_lite.inference.evaluator import Evaluator
from grpo_lite.run import files

LAST_STEP, WEIGHTS = 8, "adapter_model.safetensors"
SETTINGS = [
    "runtime.device=cpu",
    "rewards=[{name: regex, args: {pattern: '[aeiou]'}}]",
    "train.keep_checkpoints=2",
    "eval.every=3",
    "train.prompts_per_step=2",
]


class Killed(BaseException):
    """No handler of ours catches it, so nothing is saved. `test_resume.py` has the real SIGKILL."""


class Machine:
    def __init__(self, rng, monkeypatch, capsys):
        self.rng, self.capsys, self.fuse, self.evaluated = rng, capsys, None, []
        self.precious, self.rows = set(), tiny.read("rows.jsonl")
        for owner, name in ((Engine, "optim_step"), (files, "sync"), (Evaluator, "evaluate")):
            monkeypatch.setattr(owner, name, self.watched(getattr(owner, name)))

        # An undisturbed run says what each step is.
        self.run(
            "train",
            "recipe.yaml",
            "--out",
            "truth",
            sets=[*SETTINGS, f"train.steps={LAST_STEP}", "train.save_every=1", "train.keep_checkpoints=99"],
        )
        self.weights = {
            int(path.parent.name[5:]): path.read_bytes() for path in Path("truth").glob(f"checkpoints/*/{WEIGHTS}")
        }
        self.completions, self.metrics = tiny.lines("truth/completions.jsonl"), tiny.lines("truth/metrics.jsonl")
        self.before = json.loads(tiny.read("truth/eval.json"))["before"]
        shutil.rmtree("truth")
        self.steps = 2
        self.train()

    def watched(self, function):
        def wrapper(*args):
            if self.fuse is not None:
                self.fuse -= 1
                if self.fuse < 0:
                    raise Killed
            if isinstance(args[0], Evaluator):
                self.evaluated = [example.row.prompt for example in args[0].examples]
            return function(*args)

        return wrapper

    def run(self, *args, sets=()):
        """What it printed, or None if it refused or was killed. Any other failure fails the test."""
        self.capsys.readouterr()
        try:
            app([*args, *(x for item in sets for x in ("--set", item))], standalone_mode=False)
        except (InputError, Killed):
            return None
        finally:
            self.fuse = None
        return self.capsys.readouterr().out

    def some(self, pattern):
        found = sorted(Path("run").glob(pattern))
        return self.rng.choice(found) if found else None

    def train(self):
        self.steps = min(LAST_STEP, self.steps + self.rng.randint(0, 2))
        if (
            self.run("train", "recipe.yaml", "--out", "run", "--resume", sets=[*SETTINGS, f"train.steps={self.steps}"])
            is not None
        ):
            result = json.loads(tiny.read("run/eval.json"))
            assert Path("run/adapter", WEIGHTS).read_bytes() == self.weights[self.steps]
            assert result["before"] == self.before and result["after"]["step"] == self.steps
            steps = [line["step"] for line in tiny.lines("run/metrics.jsonl")]
            assert steps == sorted(set(steps))
            assert all(
                line["reward"] == self.metrics[line["step"] - 1]["reward"] for line in tiny.lines("run/metrics.jsonl")
            )
            return True

    def kill(self):
        self.fuse = self.rng.randrange(25)
        self.train()

    def checkpoint(self):
        return self.rng.choice([[], [], ["--checkpoint", "last"], ["--checkpoint", "best"], ["--checkpoint", "2"]])

    def evaluate(self):
        limit = self.rng.choice([4, 4, 20])
        if printed := self.run("eval", "run", "--json", *self.checkpoint(), sets=[f"eval.limit={limit}"]):
            result = json.loads(printed)
            seen = {line["prompt"] for line in self.completions if line["step"] <= result["after"]["step"]}
            assert not seen & set(self.evaluated) and result["rows"] == len(self.evaluated)
            return True

    def export(self):
        out = self.rng.choice(["out", "out", "other", "run/adapter"])
        if self.rng.random() < 0.2:
            self.fuse = self.rng.randrange(6)
        if printed := self.run("export", "run", "--out", out, "--force", *self.checkpoint()):
            step = int(re.search(r"Wrote step (\d+)", printed)[1])
            assert Path(out, WEIGHTS).read_bytes() == self.weights[step] and f"for {step} steps" in tiny.read(
                f"{out}/README.md"
            )
            return True

    def report(self):
        if self.run("report", "run") and (
            found := re.search(r"reward went from (\S+) to", tiny.read("run/report.html"))
        ):
            assert found[1] == f"{self.before['reward']:.3f}"
            return True

    def add_a_file(self):
        folder = self.rng.choice(["run", "run/adapter", "out", "other", self.some("checkpoints/step-*") or "run"])
        path = Path(folder, self.rng.choice(["README.md", "notes.txt"]))
        if not path.exists() and (path.parent.exists() or folder in ("out", "other")):
            tiny.write(path, text := f"mine {self.rng.random()}")
            self.precious.add(text.encode())

    def damage_a_file(self):
        path = self.some(
            self.rng.choice(
                [
                    "*.jsonl",
                    "*.jsonl",
                    "recipe.yaml",
                    "trained_rows.json",
                    "checkpoints/step-*/*.*[ns]",
                    "adapter/adapter_*",
                ]
            )
        )
        if path:
            data, at = path.read_bytes(), self.rng.randrange(path.stat().st_size + 1)
            how = self.rng.choice(["delete", "cut", "blank line"])
            if how == "delete":
                path.unlink()
            else:
                path.write_bytes(data[:at] if how == "cut" else data.replace(b"\n", b"\n\n", 1))

    def latest_checkpoint(self):
        return max(Path("run").glob("checkpoints/step-*"), default=None)

    def delete_checkpoints(self):
        folder = self.rng.choice([Path("run/checkpoints"), self.latest_checkpoint()])
        if folder and folder.exists():
            self.precious -= set(tiny.snapshot(folder).values())
            shutil.rmtree(folder)

    def change_the_data(self):
        changed = tiny.read("rows.jsonl") != self.rows
        tiny.write("rows.jsonl", self.rows if changed else self.rows.partition("\n")[2])

    def all_lines(self):
        return {
            line for path in Path("run").rglob("*.jsonl") for line in path.read_bytes().splitlines() if line.strip()
        }

    def furthest_step(self):
        contents = set(tiny.snapshot("run").values())
        return max((step for step, weights in self.weights.items() if weights in contents), default=0)

    def step(self):
        commands = [self.train] * 3 + [self.kill] * 2 + [self.evaluate] * 2 + [self.export] * 2 + [self.report]
        mishaps = [self.add_a_file] * 2 + [self.damage_a_file] * 3 + [self.delete_checkpoints, self.change_the_data]
        action, lines, furthest = self.rng.choice(commands + mishaps), self.all_lines(), self.furthest_step()
        succeeded = action()
        if action in commands:
            assert lines <= self.all_lines() and furthest <= self.furthest_step(), action.__name__
            assert self.precious <= set(tiny.snapshot(".").values()), action.__name__
        if action == self.train and not succeeded:
            self.recover()
        return action.__name__ if succeeded else None

    def recover(self):
        """As a user would, or nothing more would happen to this folder."""
        if tiny.read("rows.jsonl") != self.rows:
            self.change_the_data()
        else:
            shutil.move("run", f"given up {self.rng.random()}")
            self.steps = 2
        self.train()


@pytest.mark.parametrize("seed", [0, tiny.slow(1)])
def test_in_any_order_no_figure_is_false_and_nothing_is_destroyed(project, monkeypatch, capsys, seed):
    machine = Machine(random.Random(seed), monkeypatch, capsys)
    succeeded = {machine.step() for _ in range(45)}
    assert len(succeeded - {None}) >= 2  # refusing everything would be safe, and useless
