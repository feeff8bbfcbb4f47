import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors
import tiny
import torch

import grpo_lite
from grpo_lite.api import calls
from grpo_lite.engine.engine import Engine
from grpo_lite.run import checkpoints
from grpo_lite.run.folder import FORMAT, RunFolder

pytestmark = pytest.mark.usefixtures("project")

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
CPU = ["runtime.device=cpu"]  # a GPU's attention backward is not bit-reproducible


@pytest.fixture
def train(cli):
    def run(out, *sets, resume=False, status=0):
        return cli("train", "recipe.yaml", "--out", out, *["--resume"] * resume, sets=[*CPU, *sets], status=status)

    return run


def assert_same_run(a, b):
    assert tiny.adapter_of(a).equal(tiny.adapter_of(b))
    assert Path(a, "completions.jsonl").read_bytes() == Path(b, "completions.jsonl").read_bytes()
    first, second = (
        [
            {k: v for k, v in line.items() if "time" not in k and "memory" not in k}
            for line in tiny.lines(f"{run}/metrics.jsonl")
        ]
        for run in (a, b)
    )
    assert first == second


@pytest.mark.slow
@posix
def test_killed_20_times_it_ends_with_the_same_bits(train):
    sets = ["train.steps=150", "eval.every=7", "train.schedule=cosine", "train.learning_rate=1e-3"]
    sets += ["train.stop_early=false", "rollout.max_resamples=1", "rollout.stop=[a, b, c, d]"]
    script = Path(__file__).with_name("kill_loop.py")
    done = subprocess.run([sys.executable, script, *CPU, *sets], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout)["inside_a_save"] >= 3
    train("whole", *sets)
    assert_same_run("killed", "whole")
    assert Path("killed/eval.json").read_bytes() == Path("whole/eval.json").read_bytes()
    assert not list(Path("killed/checkpoints").glob(".*"))


@pytest.mark.parametrize(
    "sets",
    [
        ["train.prompts_per_step=12"],  # two steps are exactly one pass over the 24 training rows
        [
            "runtime.dtype=float16",
            "train.updates_per_rollout=2",
            "rollout.dynamic_sampling=true",
            "rollout.selection=uniform",
        ],
        [*tiny.UNEVEN_LENGTHS, "runtime.dtype=bfloat16", "train.learning_rate=auto"],  # it carries completions over
    ],
)
def test_a_moved_run_extends_to_the_same_bits(train, sets):
    train("whole", *sets)
    train("first", *sets, "train.steps=2")
    shutil.move("first", "moved")
    train("moved", *sets, resume=True)
    assert_same_run("moved", "whole")
    train("moved", *sets, resume=True)  # finished already
    assert_same_run("moved", "whole")


@pytest.mark.parametrize("name", ["optimizer.safetensors", "adapter_model.safetensors", "state.json", "sha256.json"])
def test_a_damaged_checkpoint_and_a_torn_log_fall_back(train, finished_run, name):
    finished_run("whole")
    shutil.copytree("whole", "run")
    file = Path("run/checkpoints/step-000004", name)
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if "adapter" in name else data[: len(data) // 2])
    with open("run/metrics.jsonl", "ab") as log:
        log.write(b'{"step": 5, "rew')
    printed = train("run", resume=True)
    assert "step-000004 is damaged" in printed.err and "after step 2" in printed.err
    assert_same_run("run", "whole")


@posix
@pytest.mark.parametrize(
    ("number", "method", "saved"), [(signal.SIGINT, "forward_backward", 2), (signal.SIGTERM, "optim_step", 3)]
)
def test_signals_save_and_say_how_to_go_on(train, finished_run, monkeypatch, number, method, saved):
    finished_run("whole")
    original, calls = getattr(Engine, method), []

    def signalled(*args):
        calls.append(result := original(*args))
        if len(calls) == 3:
            os.kill(os.getpid(), number)
        return result

    monkeypatch.setattr(Engine, method, signalled)
    printed = train("run", "train.save_every=0", status=128 + number)
    assert f"Step {saved} is saved" in printed.err and "--resume" in printed.err
    train("run", resume=True)
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), safetensors.SafetensorError("No space left")]
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(train, finished_run, monkeypatch, error):
    finished_run("whole")
    train("run", "train.steps=2")

    def full(tensors, path):
        path.write_bytes(b"half")
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", full)
        printed = train("run", "train.keep_checkpoints=1", resume=True, status=1)
    assert "disk space" in printed.err and "Step 2 is saved" in printed.err
    assert os.listdir("run/checkpoints") == ["step-000002"]
    train("run", resume=True)
    assert_same_run("run", "whole")


def test_an_incompatible_recipe_or_changed_data_is_named(train, request):
    train("run", "train.steps=2")
    request.getfixturevalue("no_weights")
    before = Path("run/recipe.yaml").read_bytes()
    assert "lora.rank was 4, now 8" in train("run", "lora.rank=8", resume=True, status=2).err
    assert "train.seed was 0" in train("run", "train.seed=2", resume=True, status=2).err
    assert "at step 2 already" in train("run", "train.steps=1", resume=True, status=2).err
    with RunFolder(Path("run")).locked():
        assert "Another trainer" in train("run", resume=True, status=2).err
    Path("rows.jsonl").write_bytes(Path("rows.jsonl").read_bytes().replace(b"Add one", b"Add 1"))
    assert "data (data.train, data.eval) has changed" in train("run", resume=True, status=2).err
    Path("run/run.json").write_text('{"format": 99}', encoding="utf-8")
    assert "Upgrade grpo-lite" in train("run", resume=True, status=2).err
    assert Path("run/recipe.yaml").read_bytes() == before


def test_the_latest_few_and_the_best_are_kept(train):
    source = "def f(completions, trainer_state, **_):\n"
    source += "    return [i % 2 - abs(trainer_state.global_step - 2) for i in range(len(completions))]"
    Path("peak.py").write_text(source, encoding="utf-8")
    sets = ["rewards=[peak.py:f]", "train.steps=7", "eval.every=1", "eval.limit=6", "train.stop_early=false"]
    printed = train("run", *sets, "train.keep_checkpoints=2")
    assert list(RunFolder(Path("run")).checkpoints()) == [2, 6, 7]
    assert "Held-out reward went from -1.500 to -4.500" in printed.out and "got worse" in printed.out
    assert "f reads the training step" in printed.out


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_of_each_format_opens_whole_without_unpickling(cli, monkeypatch, version):
    """These fixtures must never be written again. Their paths were made relative, so that they open anywhere."""
    shutil.copytree(tiny.FIXTURES / f"format-{version}", "old")
    os.chdir("old")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load unpickles"))
    harmless = {"", ".json", ".jsonl", ".yaml", ".safetensors", ".html", ".jinja"}
    assert {path.suffix for path in Path("run").rglob("*")} <= harmless
    stored = json.loads(Path("run/eval.json").read_bytes())
    assert json.loads(cli("eval", "run", "--json", sets=CPU).out)["after"] == pytest.approx(stored["after"])
    assert Path(cli("report", "run").out.strip()).exists()
    assert "export matches" in cli("export", "run", "--checkpoint", "best", "--out", "out").out
    cli("train", "run", "--resume", sets=[*CPU, "train.steps=3"])
    last, expected = tiny.lines("run/metrics.jsonl")[-1], json.loads(Path("step-3.json").read_bytes())
    assert {key: last[key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-3)
    assert tiny.adapter_of("run").abs().sum().item() == pytest.approx(expected["adapter_sum"], rel=1e-4)
    assert RunFolder(Path("run")).info()["format"] == FORMAT
    assert ("max_new_tokens changed from 8 to 10" in tiny.read("run/report.html")) == (version == 2)


def torchrun(out, *sets, resume=False):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += [
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        "-m",
        "grpo_lite",
        "train",
        "recipe.yaml",
    ]
    command += ["--out", out, *["--resume"] * resume, *(x for item in (*CPU, *sets) for x in ("--set", item))]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Adapter:") == 1


def assert_same_updates(a, b):
    for one, two in zip(tiny.lines(f"{a}/metrics.jsonl"), tiny.lines(f"{b}/metrics.jsonl"), strict=True):
        assert all(
            one[k] == pytest.approx(two[k], rel=1e-3, abs=1e-6)
            for k in ("reward", "loss", "grad_norm", "completion_tokens")
        )
    assert (tiny.adapter_of(a) - tiny.adapter_of(b)).norm() < 1e-5 * tiny.adapter_of(a).norm()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_with_uneven_shares_equal_one_and_resume(train):
    sets = "loss.type=dapo", "loss.scale_rewards=batch", "train.learning_rate=1e-3", "eval.limit=5"
    train("one", *sets)
    torchrun("two", *sets, "train.steps=2")
    torchrun("two", *sets, resume=True)
    assert_same_updates("one", "two")
    results = [json.loads(Path(run, "eval.json").read_bytes())["after"] for run in ("one", "two")]
    assert results[0] == pytest.approx(results[1])


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_a_process_with_only_flat_groups_or_none_does_not_hang(train):
    source = "def f(prompts, completions, **_):\n"
    source += "    return [len(c) * (int(p.split()[2]) % 3 == 0) for p, c in zip(prompts, completions)]"
    Path("some.py").write_text(source, encoding="utf-8")
    sets = (
        "rewards=[some.py:f]",
        "train.prompts_per_step=2",
        "train.steps=6",
        "train.learning_rate=1e-3",
        "eval.limit=1",
    )
    sets += "rollout.selection=uniform", "rollout.dynamic_sampling=true", "rollout.max_resamples=1"
    train("one", *sets)
    torchrun("two", *sets)
    assert_same_updates("one", "two")
    assert any(line["groups_sampled"] == 3 for line in tiny.lines("two/metrics.jsonl"))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_take_the_first_looks_that_one_does_and_resume_among_them(train):
    sets = *tiny.first_looks(), "train.learning_rate=1e-3", "train.steps=4", "eval.limit=0"
    train("one", *sets)
    torchrun("two", *sets, "train.steps=2")
    torchrun("two", *sets, resume=True)
    assert_same_updates("one", "two")
    assert set(Counter((x["step"], x["group"]) for x in tiny.lines("two/completions.jsonl")).values()) == {4, 8}


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_carry_over_what_one_does_and_keep_one_clock(train):
    sets = *tiny.UNEVEN_LENGTHS, "train.learning_rate=1e-3", "train.steps=6", "eval.limit=3", "train.time=1h"
    train("one", *sets)
    torchrun("two", *sets)
    assert_same_updates("one", "two")
    assert sum(line["stale_share"] > 0 for line in tiny.lines("two/metrics.jsonl")) > 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_equal_one_in_a_cold_start_and_in_episodes(train):
    shutil.copy(tiny.FIXTURES / "format-3/mine.py", "mine.py")
    sets = "rollout.environment=mine.py:Game", "rollout.max_turns=2", "rollout.stop=[e, t]", "rollout.tool_processes=1"
    sets += ("rewards=[numeric_answer]",)
    sets += "rollout.max_new_tokens=48", "train.steps=2", "train.learning_rate=1e-3"
    sets += ("sft={data: rows.jsonl, completion: answer, batch_size: 13}",)
    train("one", *sets)
    torchrun("two", *sets)
    assert_same_updates("one", "two")
    assert tiny.lines("two/metrics.jsonl")[0]["episodes/turns"] > 1


def test_a_mistaken_folder_points_to_the_run_that_was_meant(cli, train):
    train("runs/mine", "train.steps=1", "eval.limit=0")
    meant = str(Path("runs/mine"))
    assert f"Runs here: {meant}" in cli("train", "recipe.yaml", "--resume", status=2).err
    assert f"run folder: {meant}." in cli("generate", "runs/mine/adapter", "Hi", status=2).err
    assert os.listdir("runs") == ["mine"]


def test_a_resume_keeps_the_runs_algorithm_after_another_run_was_given_a_function(monkeypatch):
    monkeypatch.setitem(calls.known_functions, "another run", {})
    grpo_lite.train("recipe.yaml", "run", overrides=["train.steps=2", "rollout.selection=uniform"], progress=False)
    grpo_lite.train("recipe.yaml", "run", resume=True, progress=False)
    resumed = grpo_lite.load_recipe("run")
    assert (resumed.rollout.selection, resumed.loss.type, resumed.loss.beta) == ("uniform", "grpo", 0.04)
