"""Many rows are rendered in one pass of the chat template. Each must be as transformers renders it alone."""

from pathlib import Path

import pytest
import tiny
import trl

from grpo_lite.data.prompts import SEPARATOR, Prompter
from grpo_lite.data.rows import Row
from grpo_lite.recipe.schema import Data

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
FAMILIES = ("qwen", "llama3", "gemma", "lfm", "smollm", "phi", "deepseek_r1", "gptoss")


def say(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2])]


# What templates branch on, each followed by a row that must not inherit it.
CONVERSATIONS = [
    say("user", "First?"),
    say("system", "Be brief. /no_think", "user", "  spaces around \n"),
    say("user", "After a system prompt?"),
    say("user", "Hi", "assistant", "<think>\nHm.\n</think>\n\nHello", "user", "And now?"),
    say("user", "Add.", "assistant", "Calling.", "user", "<tool_response>1</tool_response>"),
    say("user", "{{ braces }} {% if %}"),
    say("user", "Last?"),
]


def rendered(template, conversations):
    """Ours, stock's, and how often ours called transformers."""
    tokenizer, calls = tiny.tokenizer(), []
    options = dict(chat_template=template, tokenize=False, add_generation_prompt=True, bos_token="<s>")
    stock = [tokenizer.apply_chat_template(messages, **options) for messages in conversations]

    class Counting:
        chat_template = template

        def get_chat_template(self):
            return template

        def apply_chat_template(self, *args, **kwargs):
            calls.append(args)
            return tokenizer.apply_chat_template(*args, **kwargs)

    prompter = Prompter(Counting(), Data(train="rows.csv", chat_template_kwargs={"bos_token": "<s>"}), ())
    return prompter.render_rows([Row("", messages, None, {}) for messages in conversations]), stock, len(calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_published_templates_give_the_same_text_in_one_pass(family):
    files = [file for file in TEMPLATES.glob(f"{family}*.jinja") if not {"training", "vl"} & {*file.stem.split("_")}]
    assert files
    for file in files:
        without_system = file.stem == "gemma"
        conversations = [x for x in CONVERSATIONS if not (without_system and x[0]["role"] == "system")]
        ours, stock, calls = rendered(tiny.read(file), conversations)
        assert ours == stock, file.name
        assert calls == 3, file.name  # the pass, and the first and last rows to check it


@pytest.mark.parametrize(
    ("template", "question"),
    [
        ("{{ messages[-1].content }}", f"a{SEPARATOR}b"),
        ("{{ messages[-1].content }}", SEPARATOR[0]),
        ("{{ messages[-1].content }}{{ loop is defined }}", "a"),
        ("{% if messages[-1].content == 'a' %}{% set seen = 1 %}{% endif %}{{ seen is defined }}\r\n", "a"),
        ("{% if messages[-1].content == 'a' %}{% set seen = 1 %}{% endif %}{{ seen is defined }}", "a"),
    ],
)
def test_a_template_or_text_that_the_loop_would_change_is_still_rendered_rightly(template, question):
    ours, stock, _ = rendered(template, [say("user", text) for text in ("x", question, "y", "z")])
    assert ours == stock
