"""Episodes against TRL and one stock forward, and what happens when a turn goes wrong."""

import json
import runpy
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import trl
from scripts import TEMPLATES, TOOLS, call, engine_of, follow, play

from benchmarks.count import update_pass
from grpo_lite import RunError, load_recipe
from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.objective import Objective
from grpo_lite.recipe.schema import Loss
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.scheduler import Scheduler
from grpo_lite.sandbox.choice import SANDBOXES
from grpo_lite.task.load import open_task
from grpo_lite.training.metrics import reward_metrics
from grpo_lite.training.trainer import with_advantages

pytestmark = pytest.mark.usefixtures("project")

BOTH = "rollout.tools=[tools.py:add, tools.py:echo]"
QWEN = f"model.chat_template={TEMPLATES / 'qwen2_5.jinja'}"
SCRIPTS = [
    ["It is 1."],
    ["Let me see.\n" + call("add", a=0, b=1), "It is 1"],
    [call("add", a=2, b=3) + "\n" + call("echo", text="hi"), call("nothing"), call("add", a=1), "So 7."],
    ['<tool_call>\n{"name": "add", 1}\n</tool_call>'],
]


@pytest.fixture(scope="module")
def policy():
    return tiny.policy()


def scripted(monkeypatch, scripts):
    follow(monkeypatch, lambda completion: scripts[completion.index % len(scripts)])


@pytest.mark.parametrize("family", ["llama", tiny.slow("qwen3_5_text")])
def test_tokens_masks_loss_and_gradient_are_trls_and_nothing_is_computed_twice(family, monkeypatch, tmp_path):
    from datasets import Dataset

    base, tokenizer, seen = tiny.model(family), tiny.tokenizer(), []
    policy = tiny.policy(base, graphs=False)
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    scripted(monkeypatch, SCRIPTS)
    (scored,), rollout = play(engine_of(policy), 4, BOTH, QWEN)
    ours = scored.group.completions
    assert (
        sum(seen) == len(scored.group.prompt) - 1 + sum(len(x.tokens) for x in ours) and not rollout.recomputed_tokens
    )
    sampled = [value for completion in ours for value in completion.logprobs]
    assert sampled == pytest.approx(tiny.stock_logprobs(tiny.stock(base, policy), [scored.group]), abs=5e-4)
    assert scored.rewards == [1, 1, 0, 0] and scored.lengths == [sum(x.mask) for x in ours]

    class Scripted(trl.GRPOTrainer):
        turn = 0

        def _generate_single_turn(self, prompt_ids, *_, **__):
            turns = [script[self.turn] for script in SCRIPTS if len(script) > self.turn]
            self.turn += 1
            return [[*tokenizer.encode(text), 2] for text in turns], None, None

    tokenizer.chat_template, tools = tiny.read(TEMPLATES / "qwen2_5.jinja"), runpy.run_path("tools.py")
    config = dict(use_cpu=tiny.DEVICE.type == "cpu", bf16=False, gradient_checkpointing=False, report_to="none", beta=0)
    config |= dict(per_device_train_batch_size=4, num_generations=4, max_completion_length=600, loss_type="dapo")
    rows = [{"prompt": [{"role": "user", "content": "What is 0 + 1?"}]}] * 4
    trainer = Scripted(
        tiny.stock(base, policy),
        lambda **_: scored.rewards,
        trl.GRPOConfig(str(tmp_path), **config),
        Dataset.from_list(rows),
        processing_class=tokenizer,
        tools=[tools["add"], tools["echo"]],
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    batch = trainer._generate_and_score_completions(rows)
    assert batch["prompt_ids"][0].tolist() == list(scored.group.prompt)
    for at, completion in enumerate(ours):
        there = batch["completion_mask"][at].bool()
        assert batch["completion_ids"][at][there].tolist() == completion.tokens
        assert batch["tool_mask"][at][there].bool().tolist() == completion.mask
    (expected := trainer.compute_loss(trainer.model, batch)).backward()
    dapo = load_recipe("recipe.yaml", ["loss.type=dapo"])
    sums = update_pass(policy, with_advantages([scored], dapo), Objective("dapo", 0), 1.0, UpdatePlan(2000, 64, 1))
    theirs = tiny.trainable(trainer.model)
    gradient = torch.cat([theirs[key].grad.flatten() for key in policy.adapter.trained])
    assert sums[0].item() == pytest.approx(expected.item(), abs=2e-5) and abs(expected.item()) > 0.1
    assert (policy.adapter.grad - gradient).norm() < 5e-4 * gradient.norm()


def test_the_python_tool_runs_the_models_code_within_an_episode(policy, monkeypatch):
    if all(kind.missing() for kind in SANDBOXES.values()):
        pytest.skip("no sandbox is installed")
    scripted(monkeypatch, [[call("python", code=code), "1"] for code in ("sum(range(5))", "1 / 0")])
    (scored,), _ = play(engine_of(policy), 2, "rollout.tools=[python]")
    worked, failed = (x.messages[1]["content"] for x in scored.inputs)
    assert worked == "10\n" and "ZeroDivisionError" in failed


def test_each_way_that_a_turn_goes_wrong_has_its_outcome_and_its_metric(policy, monkeypatch):
    scripts = [[call("echo", text=text), "1"] for text in ("hang", "crash", "long", "control")]
    scripted(monkeypatch, [*scripts, [call("add", a=1, b=1)] * 3, *SCRIPTS[2:]])
    (scored,), _ = play(engine_of(policy), 7, BOTH, "rollout.max_turns=3", "rollout.tool_timeout=1")
    hung, crashed, long, control, endless, errors, malformed = (x.messages for x in scored.inputs)
    assert hung[1]["content"] == "{'error': 'it took over 1 s'}" and "status 3" in crashed[1]["content"]
    assert len(long) == 1 and scored.truncated == [at == 2 for at in range(7)]
    assert len(endless) == 5 and tiny.read("calls.txt").count("add 1 1") == 2
    assert errors[4]["content"] == "{'error': 'Tool nothing not found.'}" and "tool_calls" not in malformed[0]

    completion = scored.group.completions[3]
    observed = [token for token, chosen in zip(completion.tokens, completion.mask) if not chosen]
    assert control[1]["content"] in tiny.tokenizer().decode(observed) and (observed.count(1), observed.count(2)) == (
        2,
        1,
    )
    metrics = reward_metrics([scored], Loss())
    names = "tools/timeouts tools/errors tools/malformed episodes/overflowed episodes/max_turns tools/call_frequency"
    assert [round(7 * metrics[name]) for name in names.split()] == [1, 3, 1, 1, 2, 9]


def test_others_decode_while_one_waits_for_its_tool(policy, monkeypatch):
    scripted(monkeypatch, [[call("echo", text="wait"), "1"], ["x y " * 60]])
    finish = Scheduler.finish
    monkeypatch.setattr(Scheduler, "finish", lambda *args: (Path("go").touch(), finish(*args)))
    (scored,), _ = play(engine_of(policy), 2, BOTH, "rollout.tool_timeout=20")
    assert scored.inputs[0].messages[1]["content"] == "wait"


@pytest.mark.falls_back
def test_a_retry_after_running_out_of_memory_runs_no_tool_twice(policy, monkeypatch, caplog):
    script = [call("add", a=1, b=2), call("add", a=3, b=4), "1"]
    scripted(monkeypatch, [script])
    (expected,), _ = play(engine_of(policy), 3, BOTH)
    decode, steps = Decoder.decode, iter(range(10**6))

    def failing(*args):
        if next(steps) in (len(tiny.tokenizer().encode(script[0])) + 5, 130):
            raise torch.OutOfMemoryError
        return decode(*args)

    monkeypatch.setattr(Decoder, "decode", failing)
    (scored,), _ = play(engine_of(policy), 3, BOTH)
    assert (
        caplog.text.count("Out of memory") == 2
        and sorted(tiny.read("calls.txt").splitlines()) == ["add 1 2"] * 3 + ["add 3 4"] * 3
    )
    for got, wanted in zip(scored.group.completions, expected.group.completions):
        assert (got.tokens, got.mask) == (wanted.tokens, wanted.mask) and got.logprobs == pytest.approx(
            wanted.logprobs, abs=1e-4
        )


def test_trls_environment_classes_run_and_reach_the_rewards(policy, monkeypatch, caplog):
    scripted(
        monkeypatch,
        [[call("count", by=2), call("count", by=3), "ok</x>"], [call("count", by=66)], [call("count", by=99), "no"]],
    )
    (scored,), _ = play(
        engine_of(policy),
        3,
        "rollout.environment=tools.py:Counter",
        "rewards=[tools.py:total]",
        "rollout.tool_timeout=1",
    )
    # The first and the third share a process, and the third's call hangs.
    assert scored.inputs[2].messages[1]["content"] == "{'error': 'it took over 1 s'}"
    assert scored.parts == {"total": [55, None, 3], "environment": [5, None, 0]} and scored.rewards[0] == 60
    assert "What is 0 + 1? Count.<|im_end|>" in tiny.tokenizer().decode(list(scored.group.prompt))
    assert (
        "failed in 1 of 3 episodes" in caplog.text and tiny.read("calls.txt").count("closed") == 4 + 2
    )  # with the trials


def test_an_environment_is_reset_again_as_in_trl_and_outlives_its_rewards(policy, monkeypatch):
    scripted(monkeypatch, [[call("close", door="a"), "ok"]])
    sets = "rollout.environment=tools.py:Doors", "rewards=[tools.py:resets]", "rollout.tool_processes=1"
    (scored,), _ = play(engine_of(policy), 2, *sets)
    assert min(scored.rewards) > 1 and scored.inputs[0].messages[1]["content"] == "shut"


def test_a_game_whose_rows_all_say_the_same_is_held_out_by_its_columns_and_scores_0_if_cut_off(policy, monkeypatch):
    tiny.write("rows.jsonl", "".join(json.dumps({"question": "Guess.", "secret": n % 10}) + "\n" for n in range(20)))
    sets = ["rollout.environment=tools.py:Game", "rewards=[]", "rollout.tool_processes=1", "eval.limit=5"]
    scripted(monkeypatch, [["x y " * 20]])
    (scored,), _ = play(engine_of(policy), 2, *sets, "rollout.max_new_tokens=4")
    assert scored.rewards == [0, 0]
    with open_task(load_recipe("recipe.yaml", sets)) as task:
        dataset = task.dataset
    trained, held_out = ({x.row.columns["secret"] for x in part} for part in (dataset.train, dataset.eval))
    assert (len(trained), len(held_out)) == (8, 2) and not trained & held_out


def test_a_text_environments_rewards_add_up_and_it_is_closed_whatever_happens(policy, monkeypatch):
    game = "rollout.environment=tools.py:Game", "rewards=[]", "rollout.max_turns=3"
    scripted(monkeypatch, [["<think>long</think> ab", "stop"], ["a", "b", "c"], ["raise"]])
    (scored,), _ = play(engine_of(policy), 3, *game)
    assert scored.parts["environment"] == [pytest.approx(0.6), pytest.approx(0.3), None]
    observation = "<|im_start|>user\nTurn 1.<|im_end|>\n<|im_start|>assistant\n"
    text = tiny.tokenizer().decode(scored.group.completions[0].tokens)
    assert text == "<think>long</think> ab<|im_end|>\n" + observation + "stop<|im_end|>"
    assert tiny.read("calls.txt").count("closed") == 3

    scripted(monkeypatch, [["raise"]])
    with pytest.raises(RunError, match=r"failed in every episode: KeyError.*tools.py, line"):
        play(engine_of(policy), 2, *game)
    monkeypatch.setattr(Decoder, "decode", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        play(engine_of(policy), 4, *game)
    assert tiny.read("calls.txt") == "closed\n" * 4


@pytest.mark.parametrize("family", ["gemma4_text", "lfm2", tiny.falling_back("bloom")])
def test_prompts_that_differ_within_a_group_in_a_cache_that_is_too_small(family):
    base, sets = (
        tiny.model(family),
        ["rollout.environment=tools.py:Dealt", "rewards=[]", "rollout.max_turns=3", "rollout.stop=[e, t]"],
    )
    policy = tiny.policy(base)
    groups, rollout = play(
        engine_of(policy, RolloutPlan(5, 2, 40, 0)),
        4,
        *sets,
        "rollout.max_new_tokens=90",
        "data.max_prompt_tokens=48",
        rows=2,
    )
    completions = [completion for group in groups for completion in group.group.completions]
    assert len({completion.mask.index(True) for completion in completions}) > 1 and rollout.recomputed_tokens
    assert max(len(item.messages) for group in groups for item in group.inputs) >= 3
    assert all(len(item.tokens) <= 90 for group in groups for item in group.inputs)
    expected = tiny.stock_logprobs(tiny.stock(base, policy), rollout.groups)
    assert [value for completion in completions for value in completion.logprobs] == pytest.approx(expected, abs=5e-4)


GAME = [
    "rollout.environment=tools.py:Game",
    "rewards=[]",
    "rollout.max_new_tokens=60",
    "rollout.max_turns=2",
    "rollout.stop=[e, t]",
    "rollout.tool_processes=1",
]


@pytest.mark.slow
def test_a_run_of_episodes_resumes_exactly_and_every_command_plays_them(cli):
    tiny.write("tools.py", TOOLS)
    sets = [
        *GAME,
        "rollout.tools=[tools.py:add]",
        "data.max_prompt_tokens=400",
        "train.prompts_per_step=2",
        "train.steps=2",
    ]
    assert "One episode:\n[assistant]" in cli("check", "recipe.yaml", "--sample", 1, sets=sets).out
    cli("train", "recipe.yaml", "--out", "whole", sets=sets)
    cli("train", "recipe.yaml", "--out", "run", sets=[*sets, "train.steps=1"])
    cli("train", "run", "--resume", sets=["train.steps=2"])
    assert tiny.adapter_of("run").equal(tiny.adapter_of("whole"))
    assert any(len(line["messages"]) == 3 for line in tiny.lines("run/completions.jsonl"))
    assert tiny.lines("run/metrics.jsonl")[0]["episodes/turns"] > 1 and "[user] Turn 1." in tiny.read("run/report.html")
    assert json.loads(cli("eval", "run", "--json").out)["after"] == json.loads(tiny.read("run/eval.json"))["after"]
    assert cli("generate", "run", "Hi").out.startswith("[assistant]")

    Path("tools.py").unlink()
    cli("export", "run", "--out", "out")
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "a"},
        {"role": "tool", "content": "3"},
    ]
    rendered = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(messages, tokenize=False)
    assert '"name": "add"' in rendered and "<tool_response>3</tool_response>" in rendered


@pytest.mark.parametrize(
    ("source", "setting", "message"),
    [
        ("def f(a): pass", "rollout.tools=[bad.py:f]", "needs a type hint"),
        ("import nothing_here", "rollout.tools=[bad.py:f]", "No module named"),
        ("", "rollout.tools=[gone.py:f]", "does not exist"),
        ("", "rollout.tools=[calculate]", "should be file.py:name"),
        ("class E:\n  def reset(self, **_): pass", "rollout.environment=bad.py:E", "no public method"),
        (
            "import grpo_lite\nclass E(grpo_lite.TextEnvironment):\n  def reset(self, level): pass\n  "
            "def step(self, text): pass",
            "rollout.environment=bad.py:E",
            "reset failed on line .*level",
        ),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_tools_and_environments_are_refused_before_weights_load(cli, no_weights, source, setting, message):
    import re

    tiny.write("bad.py", source)
    assert re.search(message, cli("train", "recipe.yaml", sets=[setting, "rollout.tool_processes=1"], status=2).err)


def test_the_plan_for_episodes_is_not_under_the_count():
    from benchmarks.count import LiveBytes
    from grpo_lite.model.adapter import LoraSpec
    from grpo_lite.planner.estimate import Workload
    from grpo_lite.planner.search import make_plan

    policy = tiny.policy(tiny.model(hidden_size=256, num_key_value_heads=4), dtype=torch.bfloat16)
    work = Workload(policy.spec, LoraSpec(4, 8), 2, False, 2, 8, 48, 248, gpu=False, episodic=True)
    plan = make_plan(work, 2**30)
    engine, sets = (
        engine_of(policy, plan.choices.rollout),
        [*GAME, "rollout.max_turns=8", "rollout.max_new_tokens=200", "data.max_prompt_tokens=48"],
    )
    with LiveBytes(tiny.DEVICE.type) as count:
        play(engine, 8, *sets, rows=2)
    assert 0 < count.peak <= sum(work.decoding(plan.choices.rollout, 8).values())
