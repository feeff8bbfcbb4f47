"""`sft.teacher`: a scripted endpoint on loopback, the real llama-server, and tiny models on our engine."""

import contextlib
import gc
import http.server
import json
import re
import signal
import threading
from pathlib import Path

import pytest
import scripts
import tiny

import grpo_lite
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.engine import load
from grpo_lite.export import llama_cpp
from grpo_lite.model.policy import Policy
from grpo_lite.task.load import open_task
from grpo_lite.training import lessons

pytestmark = pytest.mark.usefixtures("project")

KEY = "sk-not-a-real-key"
SHORT = ["train.steps=1", "rewards=[numeric_answer]", "rollout.max_new_tokens=16", "eval.max_new_tokens=16"]
DEMONSTRATIONS = "run/teacher/demonstrations.jsonl"


def says(text, **more):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text} | more}]}


def number_in(body):
    return int(re.search(r"(\d+) \+ 1", body["messages"][-1]["content"])[1])


def right(body):
    return says(f"#### {number_in(body) + 1}")


@contextlib.contextmanager
def endpoint(answer=right):
    """Yields the settings for it, and the requests that it has answered."""
    answered = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, content = answer(body | {"authorization": self.headers["Authorization"]})
            answered.extend([body] * (status == 200))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def handle(self):
            with contextlib.suppress(ConnectionError):  # a run that was stopped has hung up
                super().handle()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield [*SHORT, f"sft.teacher={{url: 'http://127.0.0.1:{server.server_port}/v1', model: big}}"], answered
        server.shutdown()


def train(cli, sets, *more, status=0):
    return cli("train", "recipe.yaml", "--out", "run", *more, sets=sets, status=status)


def test_right_replies_that_fit_become_the_cold_start_and_no_held_out_row_is_sent(cli, monkeypatch):
    def answer(body):
        number = number_in(body)
        assert body["authorization"] == f"Bearer {KEY}"
        if number % 5 == 1:
            return says("#### 0" if body["temperature"] == 0 else f"#### {number + 1}")
        if number % 5 == 2:
            return says(f"{KEY} " + "Let me see. " * 9 + f"#### {number + 1}")
        return says(f"<think>Easy.</think>\n#### {number + 1}", reasoning="Hm.")

    monkeypatch.setenv("TEACHERS", KEY)
    with endpoint(answer) as (sets, asked):
        printed = train(cli, [*sets, "sft.teacher.api_key_env=TEACHERS"])
    held_out = {text["prompt"] for text in tiny.lines("run/evaluations.jsonl")[0]["texts"]}
    training = {n for n in range(30) if f"What is {n} + 1?" not in held_out}
    assert len(training) == 26 and "at most 52 requests" in printed.err
    assert sorted(map(number_in, asked)) == sorted([*training, *(n for n in training if n % 5 in (1, 2))])
    rows = {row["prompt"]: row["completion"] for row in tiny.lines(DEMONSTRATIONS)}
    assert rows == {f"What is {n} + 1?": f"#### {n + 1}" for n in training if n % 5 != 2}
    assert len(tiny.lines("run/sft/metrics.jsonl")) == 3 and len(tiny.lines("run/metrics.jsonl")) == 1
    rate = sum(n % 5 != 1 for n in training) / 26
    assert f"got {rate:.1%} of 26" in printed.out and f"{rate:.3f} right" in tiny.read("run/report.html")
    assert not any(KEY.encode() in content for content in tiny.snapshot("run").values())
    assert json.loads(cli("eval", "run", "--json", sets=["eval.limit=20"]).out)["rows"] == 4


def test_prompts_that_the_student_misses_come_first(cli, monkeypatch):
    monkeypatch.setattr(lessons, "is_right", lambda _, group: int(group.inputs[0].row.answer.split()[-1]) % 2)
    with endpoint() as (sets, asked):
        train(cli, [*sets, "sft.teacher.prompts=8", "train.steps=0"])
    assert len(asked) == 8 and all(number_in(body) % 2 for body in asked)


@pytest.mark.parametrize("trouble", ["failure", "no credit", "stop"])
def test_nothing_is_lost_or_asked_twice_and_edits_are_kept(cli, trouble):
    is_broken, stopped = True, threading.Event()

    def answer(body):
        if is_broken and len(asked) == 10:
            if trouble == "stop":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                stopped.wait(30)
            return 400 if trouble == "no credit" else 503, {"error": "no"}
        return right(body)

    with endpoint(answer) as (sets, asked):
        sets.append("sft.teacher.concurrency=1")
        assert "--resume" in train(cli, sets, status=130 if trouble == "stop" else 1).err
        stopped.set()
        assert len(tiny.lines("run/teacher/replies.jsonl")) == 10
        with open("run/teacher/replies.jsonl", "ab") as file:
            file.write(b'{"place": 3, "att')
        tiny.write(DEMONSTRATIONS, json.dumps({"prompt": "Mine?", "completion": "Yes."}))
        is_broken = False
        train(cli, sets, "--resume")
    assert len(asked) == len(set(map(number_in, asked))) == 26
    assert tiny.lines(DEMONSTRATIONS)[0]["prompt"] == "Mine?" and len(tiny.lines(DEMONSTRATIONS)) == 27
    Path(DEMONSTRATIONS).unlink()  # once GRPO has begun, a resume needs neither the file nor the teacher
    train(cli, [*sets, "train.steps=2"], "--resume")


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (lambda _: says("#### 1000"), "24 wrong. To 'What is"),
        (lambda body: says("Well. " * 20 + f"#### {number_in(body) + 1}"), "Raise rollout.max_new_tokens"),
        (lambda _: (200, {"choices": [{"message": {}, "finish_reason": "length"}]}), "thinking off"),
    ],
)
def test_a_useless_teacher_is_stopped_early_and_another_can_take_over(cli, reply, advice):
    with endpoint(reply) as (sets, asked):
        assert advice in train(cli, sets, status=1).err
    assert len(asked) == lessons.TRIAL and not Path("run/sft").exists()
    with endpoint() as (sets, asked):
        assert "got 100.0% of 26" in train(cli, [*sets, "sft.teacher.model=better"], "--resume").out


def test_one_refused_prompt_is_passed_over_and_a_plain_word_is_no_secret(cli, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "answer")

    def answer(body):
        return (400, {"error": "too long"}) if number_in(body) == 3 else says(f"answer: {number_in(body) + 1}")

    with endpoint(answer) as (sets, _):
        assert "100.0% of 25" in train(cli, [*sets, "train.steps=0"]).out
    assert all(row["completion"].startswith("answer") for row in tiny.lines(DEMONSTRATIONS))


def test_it_is_not_guessed_which_reward_means_right_nor_how_to_continue_a_reply(cli, no_weights):
    tiny.write("r.py", "def a(completions, **_): return [len(x) > 0 for x in completions]\nb = a\n")
    begun = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]
    tiny.write("begun.jsonl", json.dumps({"prompt": begun, "answer": "1"}))
    with endpoint() as (sets, _):
        assert "says so (a or b)" in train(cli, [*sets, "rewards=[r.py:a, r.py:b]"], status=2).err
        assert "cannot continue" in train(cli, [*sets, "data.train=begun.jsonl", "eval.limit=0"], status=2).err


def test_the_teacher_keeps_to_its_share_of_the_time(cli, monkeypatch):
    monkeypatch.setattr(lessons, "TEACHERS_TIME", 0)
    with endpoint() as (sets, asked):
        assert "ends early" in train(cli, [*sets, "train.time=1h"]).err
    assert len(asked) == lessons.TRIAL


@pytest.mark.parametrize(
    "sets",
    [
        ["data.template=Q: {prompt}!", "data.system=Be brief."],
        ["data.template={topic}: {prompt}", "data.system_column=role"],
        ["data.template=Q: {prompt}!", "data.choices=options", "rewards=[multiple_choice]", "data.answer=letter"],
    ],
)
def test_the_file_gives_the_training_prompts_here_and_as_another_runs_data(cli, sets):
    other = {"topic": "Sums", "role": "Add.", "options": ["x", "y"], "letter": "B", "reasoning": "Not for the model."}
    rows = [row | other for row in tiny.lines("rows.jsonl")]
    tiny.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    sets = [*sets, "data.max_prompt_tokens=99", "data.hidden=[topic, role, options, letter, reasoning]"]
    with endpoint(lambda body: says("B") if "data.answer=letter" in sets else right(body)) as (teacher, _):
        train(cli, [*teacher, *sets, "train.steps=0"])
    with open_task(grpo_lite.load_recipe("recipe.yaml", [*SHORT, *sets, f"sft.data={DEMONSTRATIONS}"])) as task:
        assert sorted(list(x.example.tokens) for x in task.demonstrations) == sorted(list(x.tokens) for x in task.train)
    more_held_out = [*SHORT, *sets, f"sft.data={DEMONSTRATIONS}", "eval.limit=6"]
    with open_task(grpo_lite.load_recipe("recipe.yaml", more_held_out)) as task:
        assert len(task.demonstrations) == 24


def test_thinking_is_kept_for_a_student_that_is_rewarded_for_it(cli):
    with endpoint(lambda body: says(f"#### {number_in(body) + 1}", reasoning_content="Add.")) as (sets, asked):
        train(cli, [*sets, "rewards=[numeric_answer, think_format]", "rollout.max_new_tokens=40", "train.steps=0"])
    assert "reasoning_effort" not in asked[0]
    assert tiny.lines(DEMONSTRATIONS)[0]["completion"][0]["reasoning_content"] == "Add."


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("{url: 'http://127.0.0.1:PORT/v1', model: m}", "server is running"),
        ("{url: 'http://me:secret@127.0.0.1:PORT/v1', model: m}", "api_key_env"),
        ("{url: 'http://127.0.0.1:PORT/v1', model: m, api_key_env: NOT_SET}", "set the environment variable"),
        ("{url: '127.0.0.1:PORT', model: m}", "such as http://"),
        ("{url: 'http://127.0.0.1:PORT/v1'}", "url and model"),
        ("http://127.0.0.1:PORT/v1", "url and model"),
        ("./missing", "sft.teacher"),
        ("{name: ./missing, options: {top_k: 1}}", "is for a teacher with a url"),
    ],
)
def test_bad_teachers_are_refused_before_weights_load(cli, no_weights, teacher, message):
    teacher = teacher.replace("PORT", str(llama_cpp.loopback.free_port()))
    assert message in train(cli, [f"sft.teacher={teacher}"], status=2).err and not Path("run").exists()


def other_family():
    """Saves a teacher whose template and token ids are not the student's."""
    tiny.save_model("teacher", "qwen3")
    tokenizer = tiny.tokenizer(r"\p{L}|\s|\S")
    tokenizer.chat_template = tiny.read(scripts.TEMPLATES / "qwen3.jinja")
    tokenizer.save_pretrained("teacher")
    return tokenizer


def script_the_teacher(monkeypatch, tokenizer, turns_for):
    """Only the teacher follows the script. No other model may be in memory as one loads."""
    load_engine, loaded, script = load.load_engine, [], pytest.MonkeyPatch()
    before = sum(type(x) is Policy for x in gc.get_objects())

    def load_alone(recipe, *args):
        assert sum(type(x) is Policy for x in gc.get_objects()) == before
        script.undo()
        engine, plan = load_engine(recipe, *args)
        loaded.append(Path(recipe.model.name).name == "teacher")
        if loaded[-1]:
            scripts.follow(script, lambda x: turns_for(tokenizer.decode(list(x.prompt.tokens))), tokenizer)
        return engine, plan

    monkeypatch.setattr(load, "load_engine", load_alone)
    return loaded


def test_a_local_teacher_of_another_family_runs_alone(cli, monkeypatch):
    def turns_for(prompt):
        assert "<think>\n\n</think>" in prompt  # since the student does not think
        return [f"It is {int(re.search(r'([0-9]+) [+]', prompt)[1]) + 1}<|im_end|>"]

    loaded = script_the_teacher(monkeypatch, other_family(), turns_for)
    train(cli, [*SHORT, "sft.teacher=teacher", "runtime.cuda_graphs=false"])
    assert loaded == [False, True, False]
    assert {"prompt": "What is 3 + 1?", "completion": "It is 4"} in tiny.lines(DEMONSTRATIONS)
    Path("teacher").rename("gone")
    cli("eval", "run")


def test_a_local_teacher_plays_episodes_in_its_own_format(cli, monkeypatch):
    def turns_for(prompt):
        number = int(re.search(r"([0-9]+) [+]", prompt)[1])
        return [scripts.call("add", a=number, b=1) + "<|im_end|>", f"{number + 1}<|im_end|>"]

    tiny.write("tools.py", scripts.TOOLS)
    script_the_teacher(monkeypatch, other_family(), turns_for)
    sets = ["rollout.tools=[tools.py:add]", "rollout.tool_processes=1", "data.max_prompt_tokens=800", "eval.limit=0"]
    sets += ["rollout.max_new_tokens=200", "train.steps=0", "runtime.cuda_graphs=false"]
    train(cli, [*SHORT, *sets, "sft.teacher={name: teacher, prompts: 3}"])
    rows = tiny.lines(DEMONSTRATIONS)
    assert len(rows) == 3
    call, result, last = rows[0]["completion"]
    assert result["content"] == last["content"] == str(call["tool_calls"][0]["function"]["arguments"]["a"] + 1)


def test_plan_covers_the_teacher(cli, no_weights):
    shape_config("Qwen3-8B").save_pretrained("big")
    sets = ["sft.teacher=big", "runtime.device=cuda", "rollout.max_new_tokens=512", "data.max_prompt_tokens=256"]
    teacher = json.loads(cli("plan", "recipe.yaml", "--json", sets=[*sets, "runtime.memory=6.5GB"]).out)["teacher"]
    assert teacher["fits"] and 5 < teacher["peak_gb"] <= 6.5 and teacher["most_requests"] == 1000
    assert "smaller teacher" in cli("plan", "recipe.yaml", sets=[*sets, "runtime.memory=3GB"], status=2).err


@pytest.mark.skipif(not llama_cpp.find_server(), reason="llama.cpp's llama-server is not on the PATH")
@pytest.mark.slow
def test_the_real_llama_server_as_a_teacher(cli, finished_run, monkeypatch):
    finished_run("first")
    with monkeypatch.context() as patch:
        patch.setattr(llama_cpp, "find_server", lambda: None)
        cli("export", "first", "--format", "gguf", "--out", "out")
    with llama_cpp.serving(Path("out/model-f16.gguf"), 256) as server:
        monkeypatch.setenv("TEACHER_KEY", server.key)
        sets = [*SHORT, f"sft.teacher={{url: 'http://127.0.0.1:{server.port}/v1', model: m}}"]
        sets += ["sft.teacher.api_key_env=TEACHER_KEY", "sft.teacher.attempts=1", "sft.teacher.min_pass_rate=0"]
        train(cli, [*sets, """sft.teacher.options={grammar: 'root ::= "#### 4"'}"""])  # a random model needs help
    assert tiny.lines(DEMONSTRATIONS) == [{"prompt": "What is 3 + 1?", "completion": "#### 4"}]
    assert len(tiny.lines("run/teacher/replies.jsonl")) == 26
