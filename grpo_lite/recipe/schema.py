"""The recipe keys, with their types, defaults and meanings. Those for rows and demonstrations are in `data_schema.py`.

docs/recipe-reference.md is generated from the two. A key also says whether it is a path, whether a resume may change
it, and its value in older runs: see `keys.py`.
"""

import math
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from grpo_lite.base.choices import GB
from grpo_lite.base.durations import parse_duration
from grpo_lite.base.losses import LossType, Ratio, Scale
from grpo_lite.recipe.data_schema import OR_FUNCTION, Data, Sft, Sources, Teacher
from grpo_lite.recipe.keys import Section, key


class Model(Section):
    name: str = key(..., "Hub name or folder of a decoder-only model.", min_length=1, path="path or hub")
    revision: str | None = key(None, "Hub branch, tag or commit.")
    quantization: Literal["nf4", "none"] = key(
        "nf4", "How the frozen weights are stored; `nf4` is double-quantised.", defines_policy=True
    )
    head: Literal["dense", "int8"] = key(
        "dense",
        "How the output head is stored, and the input embeddings if they are the same weight. See [memory](memory.md).",
        defines_policy=True,
    )
    adapter: str | None = key(
        None,
        "Folder of a PEFT LoRA adapter to start from. It is also the KL reference, and replaces `lora`.",
        path="path",
    )
    chat_template: str | None = key(
        None,
        "A `.jinja` file. If absent: the starting adapter's template, or the model's.",
        path="copied",
        defines_policy=True,
    )


class Lora(Section):
    rank: int = key(16, "LoRA rank.", ge=1, le=1024)
    alpha: float = key(32, "The adapter's output is scaled by alpha / rank.", gt=0)
    targets: Literal["all-linear"] | list[str] = key("all-linear", "Or a list of layer names: `[q_proj, v_proj]`.")


class Reward(Section):
    short_form = "name"

    name: Annotated[str, OR_FUNCTION] = key(..., "A built-in reward, or `file.py:function`.", path="code")
    weight: float = key(1.0, "Its weight in the total.")
    args: dict[str, Any] = key(
        {}, "Keyword arguments for it. In text, `${env:NAME}` stands for that environment variable."
    )
    timeout: float = key(60, "Seconds that your function may take for one batch.", gt=0, le=86400, resume="free")
    per_group: bool = key(False, "Call your function once for each group, as soon as that has been sampled.")

    @model_validator(mode="before")
    @classmethod
    def _text_is_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) or callable(value) else value

    @field_validator("args")
    @classmethod
    def _can_be_stored(cls, value: dict[str, Any]) -> dict[str, Any]:
        try:
            to_json(value)
        except ValueError:
            raise ValueError(
                "should be text, numbers, lists and dicts; give other objects by functools.partial"
            ) from None
        return value


Target = Annotated[str, Field(pattern=r".:\w+$"), OR_FUNCTION]
Tool = Annotated[str, Field(pattern=r"^python$|.:\w+$"), OR_FUNCTION]


def _is_an_action(value: Any, check: Any) -> Any:
    if value != "json" and not (isinstance(value, dict) and re.search(r"\{(reply|number)\}", str(value))):
        raise ValueError(
            "should be json, or fields such as {message: '{reply}'} or {action_id: '{number}'}, with the quotes"
        )
    return check(value)


class OpenEnv(Section):
    openenv: str = key(..., "The server's address, such as `http://localhost:8000`.", resume="free")
    action: Annotated[dict[str, Any] | Literal["json"], WrapValidator(_is_an_action)] | None = key(
        None,
        "The action's fields, in which `'{reply}'` stands for the reply and `'{number}'` for its final number; "
        "or `json`, if the model writes the whole action. If absent: by the server's schema.",
    )
    observation: str | None = key(None, "What the model is shown, with `{field}` for a field. If absent: all of them.")
    reset: dict[str, Any] = key({}, "Arguments for each reset, beside a seed and the row's columns.")
    invalid_reward: float = key(-1.0, "For a reply that is not a valid action, which also ends the episode.")
    sessions: int = key(32, "Most episodes at once. It is lowered to what the server gives.", ge=1, resume="free")

    @field_validator("openenv")
    @classmethod
    def _is_an_address(cls, value: str) -> str:
        if not re.fullmatch(r"(http|ws)s?://[^\s@?]+", value):
            raise ValueError("should be an address such as http://localhost:8000, with no login or query")
        return value

    @property
    def address(self) -> str:
        return re.sub("^ws", "http", self.openenv).rstrip("/").removesuffix("/ws")


CLASS, SERVER = "a class", "a server"  # pydantic puts these into the place of an error
Environment = Annotated[
    Annotated[Target, Tag(CLASS)] | Annotated[OpenEnv, Tag(SERVER)],
    Discriminator(lambda value: SERVER if isinstance(value, dict | OpenEnv) else CLASS),
]


def _auto_or_number(value: Any, check: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be auto, or a number")
    return value if value == "auto" else check(value)


# To pydantic this is a number, so that a bad value gets one message, and not one for each side of a union.
if TYPE_CHECKING:
    AutoOrPositive = float | Literal["auto"]
else:
    AutoOrPositive = Annotated[float, Field(gt=0), WrapValidator(_auto_or_number), PlainSerializer(lambda x: x)]

# The defaults under `rollout.selection: uniform`.
PAPER_DEFAULTS: dict[str, dict[str, Any]] = {
    "rollout": {"selection": "uniform", "temperature": 1.0},
    "loss": {"type": "grpo", "beta": 0.04},
    "train": {"learning_rate": 3e-5, "warmup_steps": 10, "adam_beta1": 0.9},
}


class RolloutSettings(Section):
    selection: Literal["adaptive", "uniform"] = key(
        "adaptive",
        "How a step gets its groups: see [algorithms](algorithms.md). `uniform` is the paper's way, and brings its "
        "defaults: temperature 1, the `grpo` loss, `beta` 0.04, a learning rate of 3e-5 and `adam_beta1` 0.9.",
        older="uniform",
    )
    group_size: int = key(8, "Completions per prompt; with a first look, the most.", le=4096, resume="recorded")
    first_look: bool = key(
        True,
        "Under `adaptive`, sample half of a group, and [the rest only if none is right](algorithms.md#a-first-look).",
        resume="recorded",
        older=False,
    )
    max_new_tokens: int = key(512, "Cap on a completion's length.", ge=1, resume="recorded")
    temperature: AutoOrPositive = key(
        "auto",
        "Used for sampling and for every log-prob. `auto` is 0.7, and rises to 1 if samples are too alike to teach.",
        resume="recorded",
    )
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    top_k: int = key(0, "Sample from this many likeliest tokens; 0 is all.", ge=0)
    min_p: float = key(0.0, "Sample from tokens at least this share as likely as the likeliest.", ge=0, le=1)
    stop: list[str] = key([], "Texts that end a completion, such as `</answer>`. Rewards see them.", resume="recorded")
    tools: list[Tool] = key(
        [],
        "Functions that the model may call, each as `file.py:function`, or `python`. See [tools](tools.md).",
        path="code",
    )
    environment: Environment | None = key(
        None,
        "A class, as `file.py:Class`, of which each episode gets an instance; or a server: see *OpenEnv*.",
        path="code",
    )
    max_turns: int = key(8, "Most turns of the model's in an episode.", ge=1, resume="recorded")
    tool_timeout: float = key(
        30, "Seconds that one call of a tool or an environment may take.", gt=0, le=86400, resume="free"
    )
    tool_processes: int = key(4, "Calls that can run at once.", ge=1, le=256, resume="free")
    dynamic_sampling: bool = key(
        False,
        "Under `uniform`, replace groups whose rewards are all equal (DAPO). `adaptive` always does.",
        resume="recorded",
    )
    max_resamples: int = key(
        3, "Most extra batches of groups that a step samples to find useful ones.", ge=1, resume="recorded"
    )

    @property
    def episodic(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def first_temperature(self) -> float:
        """The temperature that training starts at, and that evaluation samples at."""
        return 0.7 if self.temperature == "auto" else self.temperature

    @field_validator("stop", "tools", mode="before")
    @classmethod
    def _one_text_or_several(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) or callable(value) else value or []
        if isinstance(texts, list) and "" in texts:
            raise ValueError("an empty text would end every completion at once")
        return texts

    @field_validator("group_size")
    @classmethod
    def _has_a_baseline(cls, value: int) -> int:
        if value < 2:
            raise ValueError("must be at least 2, because GRPO learns by comparing completions of the same prompt")
        return value


class Loss(Section):
    type: LossType = key(
        "cispo",
        "See [algorithms](algorithms.md). If absent where `epsilon`, `epsilon_high` or `ratio` is set: `grpo`.",
        resume="recorded",
    )
    beta: float = key(
        0.0, "Weight of the KL term; with 0, the KL is only measured, on a sample.", ge=0, resume="recorded"
    )
    epsilon: float = key(0.2, "The ratio is clipped below at 1 - epsilon.", gt=0, lt=1)
    epsilon_high: float | None = key(None, "And above at 1 + epsilon_high; `epsilon` if absent.", gt=0)
    scale_rewards: Scale | None = key(
        None,
        "What divides advantages: the standard deviation of the group or the batch, or [the group's mean]"
        "(algorithms.md#losses). If absent: `mean` for `cispo`, `none` for `dr_grpo`, else `group`.",
    )
    ratio: Ratio = key("token", "One importance ratio per token, or per completion (GSPO).")
    kl_correction: bool = key(False, "Weight k3 by the ratio, so that its gradient is that of KL(policy, reference).")
    mask_truncated: bool = key(False, "Leave completions that hit the cap out of the loss.")
    skip_flat_groups: bool = key(True, "Do not run groups with equal rewards through the update, KL term included.")

    @model_validator(mode="before")
    @classmethod
    def _clipping_needs_a_loss_that_clips(cls, value: Any) -> Any:
        asks_for_clipping = isinstance(value, dict) and value.keys() & {"epsilon", "epsilon_high", "ratio"}
        return {"type": "grpo"} | value if asks_for_clipping else value


STEPS_TO_GROW = 10  # after so many, an adaptive step needs one more useful group


class Train(Section):
    time: str | None = key(
        None,
        "[A budget](runs.md#a-time-budget) for the whole run and its resumes, such as `8h`, `90m` or `45s`.",
        resume="free",
    )
    steps: int | None = key(
        None,
        "A step is one rollout and its updates. If absent: 300, or no limit with `time`. "
        "With `sft`, 0 ends the run after that.",
        ge=0,
        resume="free",
    )
    epochs: float | None = key(
        None,
        "The length as passes over the training rows, at `prompts_per_step` rows a step. It replaces `steps`.",
        gt=0,
        resume="free",
    )
    patience: int | None = key(
        None, "End the run when so many evaluations in a row have not beaten the best.", ge=1, resume="free"
    )
    stop_early: bool = key(
        True,
        "[End a run](runs.md#how-a-run-ends) that has collapsed, or that has nothing to learn from.",
        resume="free",
    )
    prompts_per_step: int = key(
        4,
        "Groups per step, over all processes. Under `adaptive`, groups that teach, once the run is under way.",
        ge=1,
        le=100_000,
    )
    updates_per_rollout: int = key(
        1, "Optimizer steps on each rollout; clipping acts from the second.", ge=1, resume="recorded"
    )
    learning_rate: AutoOrPositive = key(
        "auto", "AdamW's peak learning rate. `auto` follows from how far a step moves the policy.", resume="recorded"
    )
    warmup_steps: int | None = key(None, "Steps of linear warm-up. If absent: 10, or none with an `auto` rate.", ge=0)
    schedule: Literal["constant", "linear", "cosine"] = key("constant", "After warm-up; the last two decay to 0.")
    adam_beta1: float = key(0.5, "AdamW's momentum. The cold start (`sft`) always uses 0.9.", ge=0, lt=1, older=0.9)
    weight_decay: float = key(0.0, "AdamW's weight decay.", ge=0)
    max_grad_norm: float = key(1.0, "Gradients are clipped to this norm.", gt=0)
    seed: int = key(0, "Seeds the adapter, the order of prompts and sampling.", ge=0, lt=2**32)
    save_every: int = key(
        25, "Steps between checkpoints; 0 saves only at evaluations and the end.", ge=0, resume="free"
    )
    keep_checkpoints: int = key(3, "How many of the latest to keep, beside the best.", ge=1, resume="free")
    log_to: list[Literal["tensorboard", "wandb"]] = key(
        [], "Also send metrics here; each needs its extra.", resume="free"
    )

    @field_validator("time")
    @classmethod
    def _is_a_duration(cls, value: str | None) -> str | None:
        if value is not None:
            parse_duration(value)
        return value

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.time) if self.time else None

    @property
    def most_steps(self) -> int:
        if self.steps is not None:
            return self.steps
        return sys.maxsize if self.time else 300

    def useful_groups(self, step: int) -> int:
        """Returns how many groups must teach in the adaptive step after `step`.

        Early on, groups mostly agree on what to change, so that many small updates beat few large ones.
        """
        return min(1 + step // STEPS_TO_GROW, self.prompts_per_step)

    @property
    def warmup(self) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        return 0 if self.learning_rate == "auto" else 10


class OtherSet(Section):
    data: Sources = key(..., "Its rows, given as for `data.train`.")
    reward: Reward = key(..., "What scores a reply, given as an item of `rewards`.")
    system: str | None = key(None, "Its system prompt. The task's own system prompt and template are not used.")


class Eval(Section):
    limit: int = key(200, "Most held-out rows; 0 means no evaluation and nothing held out.", ge=0)
    every: int = key(100, "Steps between evaluations; 0 evaluates only before and after.", ge=0, resume="free")
    samples: int = key(
        0, "Also sample this many answers per row, for pass@k and majority vote.", ge=0, le=4096, resume="free"
    )
    metric: Annotated[str, Field(min_length=1), OR_FUNCTION] | None = key(
        None,
        "The reward whose full marks count as accuracy: one under `rewards`, or another that only evaluation runs. "
        "If absent: the first built-in one that compares with gold answers, where there is one.",
        path="code",
        resume="free",
    )
    full_marks: float | None = key(
        None,
        "The highest score that `eval.metric` gives. If absent: 1, where the metric is built in or gives that "
        "to gold answers. Otherwise the run is judged by the metric's mean.",
        resume="free",
    )
    max_new_tokens: int | None = key(
        None,
        "Cap on a held-out reply. If absent: four times `rollout.max_new_tokens`, at least 256, and at most "
        "2,048 over it. It is never under `rollout.max_new_tokens`.",
        ge=0,
        resume="free",
        older=0,
    )
    also: dict[str, OtherSet | None] = key(
        {},
        "Other questions, by name, on which to look for forgetting. `general` is built in; `general: null` drops it.",
        resume="free",
    )


class Runtime(Section):
    device: str = key("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = key(
        "auto", "`auto` is bfloat16 from compute capability 8.0, float16 on older GPUs and float32 on a CPU."
    )
    kernels: Literal["auto", "triton", "torch"] = key("auto", "`auto` is Triton on a GPU, and PyTorch on a CPU.")
    memory: str = key(
        "auto", "The budget, such as `5GB` (2^30 bytes each); `auto` is what is free, less some headroom."
    )
    cuda_graphs: bool = key(True, "Capture the decode step as a CUDA graph.")

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", value):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return value

    @field_validator("memory")
    @classmethod
    def _is_a_size(cls, value: str) -> str:
        _parse_size(value)
        return value

    @property
    def memory_bytes(self) -> int | None:
        return _parse_size(self.memory)


def _parse_size(text: str) -> int | None:
    if text == "auto":
        return None
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*([gm])(?:i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("should be auto, or a size with its unit such as 5GB or 4500MB")
    return int(float(match[1]) * (GB if match[2] == "g" else 2**20))


def _given(section: Any) -> dict[str, Any]:
    """Returns the keys that a section sets, before it is validated."""
    if isinstance(section, Section):
        return {name: getattr(section, name) for name in section.model_fields_set}
    return section if isinstance(section, dict) else {}


class Recipe(Section):
    model: Model
    lora: Lora = Lora()
    data: Data = Data()
    sft: Sft | None = None
    rewards: list[Reward] = key([], "What scores a completion.", resume="recorded")
    rollout: RolloutSettings = RolloutSettings()
    loss: Loss = Loss()
    train: Train = Train()
    eval: Eval = Eval()
    runtime: Runtime = key(Runtime(), "Where and how it computes.", resume="free")

    @model_validator(mode="before")
    @classmethod
    def _uniform_brings_the_papers_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict) or _given(value.get("rollout")).get("selection") != "uniform":
            return value
        wellformed = [name for name in PAPER_DEFAULTS if isinstance(value.get(name), dict | Section | None)]
        return value | {name: PAPER_DEFAULTS[name] | _given(value.get(name)) for name in wellformed}

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        if not (self.data.train or self.rollout.environment):
            raise ValueError("The recipe needs 'data.train'")
        if not (self.train.most_steps or self.train.epochs or self.sft):
            raise ValueError("train.steps: should be at least 1, unless the recipe has an sft section")
        if not (self.rewards or self.rollout.environment) and (self.train.most_steps or self.train.epochs):
            raise ValueError("The recipe needs 'rewards', with at least one; or an environment that gives the reward")
        if self.teacher and not (self.rewards or self.rollout.environment):
            raise ValueError("sft.teacher needs 'rewards', to tell which of its replies are right")
        if self.teacher and self.teacher.url and self.rollout.episodic:
            raise ValueError("sft.teacher: an endpoint cannot play episodes. Give the name of a model to run here")
        if self.train.patience and not (self.eval.limit and self.eval.every):
            raise ValueError("train.patience counts evaluations, so eval.limit and eval.every must be above 0")
        return self

    @property
    def teacher(self) -> Teacher | None:
        return self.sft.teacher if self.sft else None

    @property
    def cache_cap(self) -> int:
        """The longest that a sequence can grow beyond its group's prompt.

        An environment may give it a prompt of its own.
        """
        return self.rollout.max_new_tokens + (self.data.max_prompt_tokens if self.rollout.environment else 0)

    @property
    def streams(self) -> bool:
        """Whether new groups join the decode batch as others finish."""
        return self.rollout.selection == "adaptive" and not self.rollout.episodic

    @property
    def reward_scaling(self) -> Scale:
        if self.loss.scale_rewards:
            return self.loss.scale_rewards
        if self.loss.type == "cispo":
            return "mean"
        return "none" if self.loss.type == "dr_grpo" else "group"

    def with_length(self, rows: int) -> Self:
        """Returns a copy with `train.steps` worked out, unless time alone ends the run."""
        if self.train.epochs:
            steps = math.ceil(round(self.train.epochs * rows / self.train.prompts_per_step, 6)) or 1
        elif self.train.time:
            return self
        else:
            steps = self.train.most_steps
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})

    def with_defaults(self, defaults: dict[str, dict[str, Any]]) -> Self:
        """Returns a copy with these values, by section, for the keys that it leaves unset."""
        sections = {name: getattr(self, name) for name in defaults}
        return self.model_copy(
            update={name: x.model_copy(update=defaults[name] | _given(x)) for name, x in sections.items()}
        )

    def with_model(self, **changes: Any) -> Self:
        """Returns a copy with these keys of `model` changed."""
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})
