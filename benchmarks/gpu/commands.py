"""The parts that run whole commands: pytest, and `grpo-lite` as a user would."""

import json
import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.gpu.budgets import GAP_LIMIT
from benchmarks.gpu.setting import Setting
from grpo_lite import load_recipe
from grpo_lite.base.hardware import pick_dtype
from grpo_lite.run.folder import METRICS, RunFolder

TESTS = Path(__file__).parents[2] / "tests"


def gpu_tests(setting: Setting, *folders: str) -> None:
    # Only the files that hold such tests are collected. Others import packages that a GPU machine may not have.
    files = [path for name in folders for path in sorted((TESTS / name).glob("test_*.py"))]
    files = [path for path in files if "mark.gpu" in path.read_text(encoding="utf-8")]
    report = setting.folder / "tests.xml"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "2", f"--junitxml={report}", *files]
    )
    cases = list(ElementTree.parse(report).iter("testcase"))

    def names(*outcomes: str) -> list[str]:
        return [case.attrib["name"] for case in cases if any(child.tag in outcomes for child in case)]

    setting.results.add(tests=len(cases), skipped_tests=names("skipped"), failed_tests=names("failure", "error"))
    if done.returncode:
        setting.results.add_problem(f"pytest failed {len(names('failure', 'error'))} of {len(cases)} tests.")


def train_resume_export(setting: Setting) -> None:
    """Trains for two steps, resumes for two more, and exports. An export fails unless it matches the trained model."""
    recipe = setting.write_recipe(
        "gsm8k-0.5b",
        rollout={"max_new_tokens": 64},
        train={"steps": 2, "learning_rate": 1e-3, "warmup_steps": 0},
        eval={"limit": 16},
        runtime={"memory": "3GB"},
    )
    run, results = setting.folder / "run", setting.results

    def command(*arguments: object) -> str:
        line = [sys.executable, "-m", "grpo_lite", *map(str, arguments)]
        return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout

    if not setting.rehearse:  # the interpreter takes minutes over it, and the tests run it there
        results.add(doctor=json.loads(command("doctor", "--json")))
    command("train", recipe, "--out", run)
    command("train", recipe, "--out", run, "--resume", "--set", "train.steps=4")
    steps = RunFolder(run).read(METRICS)
    results.add(steps=steps)
    capability = None if setting.rehearse else torch.cuda.get_device_capability()
    limit = GAP_LIMIT[pick_dtype(load_recipe(recipe).runtime.dtype, capability)]
    if [step["step"] for step in steps] != [1, 2, 3, 4]:
        results.add_problem("The resumed run does not have steps 1 to 4.")
    if not all(0 < step["grad_norm"] < math.inf and step["logprob_gap"] < limit for step in steps):
        results.add_problem(f"A step has no finite gradient, or a sampler-trainer gap over {limit}.")
    if not steps[2]["kl"] > steps[0]["kl"]:
        results.add_problem("The resumed run did not go on from the trained adapter.")
    for kind in ("adapter", "merged"):
        printed = command("export", run, "--format", kind, "--out", setting.folder / kind)
        results.add(**{f"export_{kind}": printed})
        if "The export matches" not in printed:
            results.add_problem(f"The {kind} export was not shown to match the trained model.")
