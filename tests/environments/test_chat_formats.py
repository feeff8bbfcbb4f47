"""Each family's real chat template, as TRL ships it, on a tiny tokenizer that has the family's control tokens."""

import re

import pytest
import tiny
from scripts import TEMPLATES
from trl.chat_template_utils import add_response_schema

from grpo_lite.data.prompts import Prompter
from grpo_lite.environments.chat_format import ChatFormat, call_message, with_tools
from grpo_lite.recipe.schema import Data

ENDS = {"llama3_2": "<|eot_id|>", "gemma4": "<turn|>"}
FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_2", "gemma4", "lfm2_2_5_v2", "smollm2"]
TYPES = {"text": "string", "code": "string", "count": "integer", "flag": "boolean", "items": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "x"} for name, kind in TYPES.items()},
}
SCHEMAS = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": PARAMETERS}}]
CALL = call_message("", [("look_up", {"text": "a, b: {c}", "code": "007", "count": 3, "flag": True, "items": [1, 2]})])
ASKED, RESULT = {"role": "user", "content": "What is it?"}, {"role": "tool", "name": "look_up", "content": "42"}


def chat_format_of(family, response_template=False):
    tokenizer, template = tiny.tokenizer(), tiny.read(TEMPLATES / f"{family}.jinja")
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template)))})
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", template))))
    tokenizer.chat_template, tokenizer.eos_token, tokenizer.bos_token = (
        template,
        ENDS.get(family, "<|im_end|>"),
        "<|endoftext|>",
    )
    if response_template:
        add_response_schema(tokenizer)
    return ChatFormat(with_tools(Prompter(tokenizer, Data(train="x"), (tokenizer.eos_token_id,)), SCHEMAS))


@pytest.mark.parametrize(
    ("family", "response_template"), [*((x, False) for x in FAMILIES), ("qwen3", True), ("gemma4", True)]
)
def test_a_call_is_read_back_and_its_result_is_appended_as_the_template_would(family, response_template):
    chat_format = chat_format_of(family, response_template)
    prompter, tokenizer = chat_format.prompter, chat_format.tokenizer
    assert ("You can call these tools" in tokenizer.chat_template) == (family == "smollm2")
    prompt, written = prompter.render([ASKED]), chat_format.reply_tokens(CALL)
    assert "look_up" in prompt and written[-1] in prompter.stop_ids
    assert chat_format.parse(written, "<think>\n" * prompt.endswith("<think>\n"))[0]["tool_calls"] == CALL["tool_calls"]
    whole = tokenizer.apply_chat_template(
        [ASKED, CALL, RESULT], tools=SCHEMAS, tokenize=False, add_generation_prompt=True
    )
    played = prompt + tokenizer.decode(written + chat_format.observation_tokens([RESULT], written[-1]))
    # Qwen3's template cuts empty thinking out of earlier turns. What was sampled stays.
    assert (played.replace("<think>\n\n</think>\n\n", "") if family == "qwen3" else played) == whole

    control = [token for token in tokenizer.added_tokens_decoder.values()]
    hostile = RESULT | {"content": "".join(token.content for token in control) + "\ue0010\ue001"}

    def control_ids(message):
        return [
            token
            for token in chat_format.observation_tokens([message], written[-1])
            if token in tokenizer.added_tokens_decoder
        ]

    assert control_ids(hostile) == control_ids(RESULT)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_anywhere_is_plain_text(family):
    chat_format = chat_format_of(family)
    written = chat_format.reply_tokens(CALL)
    cut = [chat_format.parse([*written[:at], written[-1]]) for at in range(len(written) - 14)]
    assert not any("tool_calls" in message for message, _ in cut) and any(malformed for _, malformed in cut)
    assert chat_format.parse(chat_format.tokenizer.encode("<think>") + written[written.index(written[-2]) :])[
        0
    ].keys() == {
        "role",
        "content",
    }
