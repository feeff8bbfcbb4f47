"""`inspect`, `compare`, `chat` and progress. What they show is checked against the run's own logs."""

import html
import io
import json
import re
import shutil
import time
from pathlib import Path

import pytest
import tiny

import grpo_lite
from grpo_lite.display import training
from grpo_lite.inference.generate import Answerer
from grpo_lite.rollout.decoder import Decoder

pytestmark = pytest.mark.usefixtures("project")

SETTINGS = ["data.eval=held.jsonl", "eval.limit=20", "eval.metric=metric.py:odd", "eval.full_marks=1"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_dir):
    """Two runs. The second holds out the first's last 15 rows, in reverse order, and 5 others."""
    folder = tiny.write_project(tmp_path_factory.mktemp("runs"), model_dir)
    tiny.write(
        folder / "metric.py", "def odd(completions, **_):\n    return [sum(x.encode()) % 2 for x in completions]\n"
    )
    for name, numbers in (("held", range(40, 60)), ("other", range(64, 44, -1))):
        rows = [{"question": f"{n}: add one to {n * 7}", "answer": n * 7 + 1} for n in numbers]
        tiny.write(folder / f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        grpo_lite.train("recipe.yaml", "a", overrides=SETTINGS)
        grpo_lite.train("recipe.yaml", "b", overrides=[*SETTINGS, "data.eval=other.jsonl", "train.seed=5"])
    return folder


def marks(run, at):
    evaluation = tiny.lines(run / "evaluations.jsonl")[at]
    return dict(zip((text["prompt"] for text in evaluation["texts"]), evaluation["rows"]["accuracy"], strict=True))


def test_inspect_agrees_with_the_logs_and_the_report_shows_the_same(trained, cli):
    run = trained / "a"
    logged = tiny.lines(run / "completions.jsonl")

    def inspect(*options):
        return json.loads(cli("inspect", run, "--json", "--limit", 99, *options).out)

    views = inspect()
    assert views["best"][0]["reward"] == max(x["reward"] for x in logged)
    assert views["worst"][0]["reward"] == min(x["reward"] for x in logged)
    solved = {x["prompt"] for x in logged if x["rewards"]["numeric_answer"] == 1}
    assert {x["prompt"] for x in views["unsolved"]["rows"]} == {x["prompt"] for x in logged} - solved
    one = inspect("--search", views["unsolved"]["rows"][0]["prompt"])["unsolved"]
    assert (one["count"], one["prompts"]) == (1, 1)
    before, after = marks(run, 0), marks(run, -1)
    assert len(before) == 20 and before != after
    assert {x["prompt"] for x in views["fixed"]["rows"]} == {x for x in before if after[x] > before[x]}
    assert {x["prompt"] for x in views["broken"]["rows"]} == {x for x in before if after[x] < before[x]}

    group = inspect("--view", "group", "--step", 2, "--group", 3)["group"]
    assert sorted(x["completion"] for x in group) == sorted(x["completion"] for x in logged[20:24])
    assert {x["step"] for x in inspect("--step", "2-3")["best"]} == {2, 3}
    assert {x["prompt"] for x in inspect("--search", logged[0]["prompt"].upper())["best"]} == {logged[0]["prompt"]}
    assert all(not x["truncated"] for x in inspect("--finished")["best"])
    assert "letters" in cli("inspect", run, "--reward", "leters", status=2).err
    assert "range" in cli("inspect", run, "--step", "3-1", status=2).err
    assert "only reached step" in cli("inspect", run, "--step", 99, status=2).err
    assert "never solved" in cli("inspect", run).out

    page = tiny.read(run / "report.html")
    assert all(x["prompt"] in html.unescape(page) for x in [*views["fixed"]["rows"][:3], views["best"][0]])
    assert not re.search(r"""(src|href)=["']https?:""", page)


def test_compare_pairs_rows_by_what_they_are_and_not_by_their_place(trained, cli):
    runs = trained / "a", trained / "b"
    result = json.loads(cli("compare", *runs, "--json", "--out", "both.html").out)
    a, b = (marks(run, -1) for run in runs)
    common = a.keys() & b.keys()
    assert set(result["settings"]) == {"data.eval.path", "train.seed"} and result["settings"]["train.seed"] == [0, 5]
    assert result["held_out"]["rows"] == len(common) == 15
    difference = result["held_out"]["differences"][1]
    wins, losses = (sum(b[x] - a[x] == sign for x in common) for sign in (1, -1))
    assert difference["mean"] == pytest.approx((wins - losses) / 15) and wins + losses
    up, down = (wins + 1) / 17, (losses + 1) / 17  # Bonett and Price
    assert difference["high"] == pytest.approx(up - down + 1.96 * ((up + down - (up - down) ** 2) / 17) ** 0.5, 1e-3)
    assert "train.seed" in tiny.read("both.html") and "15 shared rows" in cli("compare", *runs).out
    assert "two or more" in cli("compare", runs[0], runs[0], status=2).err
    cli("compare", runs[0], "nowhere", status=2)
    assert "unfinished" not in cli("compare", *runs).out
    info = shutil.copytree(runs[1], Path("stopped")) / "run.json"
    tiny.write(info, json.dumps(json.loads(tiny.read(info)) | {"finished": False}))
    assert "stopped is unfinished" in cli("compare", runs[0], "stopped").out


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_runs_can_be_inspected_and_compared(version, trained, cli):
    for name in ("old", "copy"):
        shutil.copytree(tiny.FIXTURES / f"format-{version}/run", name)
    before = tiny.snapshot("old")
    views = json.loads(cli("inspect", "old", "--json").out)
    assert views["best"][0]["reward"] == max(x["reward"] for x in tiny.lines("old/completions.jsonl"))
    assert len({x["prompt"] for x in views["group"]}) == 1
    cli("inspect", "old")
    assert "The settings are the same" in cli("compare", "old", "copy").out
    assert "no paired difference" in cli("compare", "old", trained / "a").out
    assert tiny.snapshot("old") == before


def test_chat_streams_switches_models_and_remembers(trained, cli, monkeypatch):
    before, after = (line["texts"] for line in tiny.lines(trained / "a/evaluations.jsonl"))
    old, new = next(pair for pair in zip(before, after) if pair[0]["completion"] != pair[1]["completion"])
    asked, pieces, answer = [], [], Answerer.answer

    def watched(self, examples, temperature, seed, base, on_text):
        asked.append(examples[0].row.prompt)
        return answer(self, examples, temperature, seed, base, lambda text: (pieces.append(text), on_text(text)))

    monkeypatch.setattr(Answerer, "answer", watched)
    typed = [new["prompt"], "/base", "/again", "/trained", "And?", "x" * 9000, "/reset", new["prompt"], "/quit", "No"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    printed = cli("chat", trained / "a")
    assert printed.out.startswith(f"{new['completion']}\n{old['completion']}\n")
    assert printed.out.endswith(new["completion"] + "\n") and "too long" in printed.err
    assert [message["content"] for message in asked[2]] == [new["prompt"], old["completion"], "And?"]
    assert len(asked) == 4 and len(pieces) > 8


def test_a_file_is_answered_in_batches_and_in_order(trained, cli, monkeypatch):
    texts, widths, step = tiny.lines(trained / "a/evaluations.jsonl")[-1]["texts"], [], Decoder.step
    monkeypatch.setattr("grpo_lite.api.loaded.BATCH", 12)
    monkeypatch.setattr(Decoder, "step", lambda *args, **kwargs: widths.append(1) or step(*args, **kwargs))
    tiny.write("new.csv", "question\n" + "\n".join(text["prompt"] for text in texts))
    printed = cli("generate", trained / "a", "--file", "new.csv", sets=["eval.limit=0"])
    answers = [json.loads(line) for line in printed.out.splitlines()]
    assert [(x["prompt"], x["completion"]) for x in answers] == [(x["prompt"], x["completion"]) for x in texts]
    assert 0 < len(widths) <= 3 * 8  # two batches and the start-up check; one by one would take 20 * 8
    cli("generate", trained / "a", "--file", "absent.csv", status=2)
    cli("generate", trained / "a", status=2)


def test_a_long_phase_says_how_far_it_is_off_a_terminal(cli, monkeypatch):
    seen, tick, step = [], training.Display.tick, Decoder.step
    monkeypatch.setattr(training, "QUIET_SECONDS", 0)
    monkeypatch.setattr(training.Display, "tick_seconds", 0.001)
    monkeypatch.setattr(training.Display, "tick", lambda self, status: (tick(self, status), seen.append(status)))

    def wait_for_a_tick(*args, **kwargs):
        count = len(seen)
        while 0 < len(seen) < count + 2:  # there are none during the start-up checks
            time.sleep(0.001)
        return step(*args, **kwargs)

    monkeypatch.setattr(Decoder, "step", wait_for_a_tick)
    log = cli("train", "recipe.yaml", sets=["train.steps=1"]).err
    for phase, total in (("evaluation", 4), ("rollout", 12)):
        assert re.search(rf"{phase}: \d+ of {total} completions, [1-9][\d,]* tokens a second", log)
    assert "\x1b" not in log and Path("runs/recipe/adapter").exists()
