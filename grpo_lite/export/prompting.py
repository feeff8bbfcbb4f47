"""Carrying the training prompt into an export. Asked without it, a model seems to have forgotten its training."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from grpo_lite.base.errors import InputError
from grpo_lite.data.prompts import Prompter


def adds_bos(prompter: Prompter) -> bool:
    """Whether training prompts begin with it. With a chat template, that is for the template to say."""
    tokenizer = prompter.tokenizer
    if tokenizer.bos_token_id is None or tokenizer("a")["input_ids"][0] != tokenizer.bos_token_id:
        return False
    return prompter.encode([prompter.render("a")])[0][0] == tokenizer.bos_token_id


def _literal(value: Any) -> str:
    """Writes a value in Jinja, which is JSON except for its name for null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def chat_template(prompter: Prompter) -> str:
    """Returns the model's own template, behind a preamble that does what `Prompter.messages` does."""
    data = prompter.data
    # Not as defaults: llama.cpp passes its own value for enable_thinking.
    preamble = "".join(f"{{%- set {name} = {_literal(value)} -%}}" for name, value in data.chat_template_kwargs.items())
    if prompter.tools:
        preamble += f"{{%- if not tools -%}}{{%- set tools = {_literal(prompter.tools)} -%}}{{%- endif -%}}"
    if data.template:
        wrapped = " + m['content'] + ".join(map(_literal, data.template.split("{prompt}")))
        preamble += (
            "{%- set grpo = namespace(last=-1, messages=[]) -%}"
            "{%- for m in messages -%}{%- if m['role'] == 'user'"
            + (" and grpo.last < 0" if prompter.observes else "")
            + " -%}{%- set grpo.last = loop.index0 -%}{%- endif -%}"
            "{%- endfor -%}{%- for m in messages -%}{%- if loop.index0 == grpo.last -%}"
            "{%- set grpo.messages = grpo.messages + [{'role': 'user', 'content': " + wrapped + "}] -%}"
            "{%- else -%}{%- set grpo.messages = grpo.messages + [m] -%}{%- endif -%}{%- endfor -%}"
            "{%- set messages = grpo.messages -%}"
        )
    if data.system:
        preamble += (
            "{%- if messages[0]['role'] != 'system' -%}"
            "{%- set messages = [{'role': 'system', 'content': "
            + _literal(data.system)
            + "}] + messages -%}{%- endif -%}"
        )
    if prompter.chats:
        return preamble + prompter.tokenizer.get_chat_template()
    joined = (
        "{%- for m in messages -%}{{ m['content'] }}{%- if not loop.last -%}{{ '\\n\\n' }}{%- endif -%}{%- endfor -%}"
    )
    return preamble + "{{ bos_token }}" * adds_bos(prompter) + joined


def write_tokenizer(folder: Path, prompter: Prompter, min_p: float = 0) -> None:
    """Saves the tokenizer, with a generation config that holds the stops and none of the base model's sampling
    settings.
    """
    tokenizer = copy.deepcopy(prompter.tokenizer)
    tokenizer.chat_template = chat_template(prompter)
    tokenizer.save_pretrained(folder)
    stops = list(prompter.stop_ids) or None
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else stops and stops[0]
    settings = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": pad}
    settings |= {"stop_strings": list(prompter.stop_texts) or None, "min_p": min_p or None}
    GenerationConfig(**settings).to_json_file(
        folder / "generation_config.json"
    )  # saving refuses min_p without do_sample


def fits_a_modelfile(text: str) -> bool:
    """A Modelfile has no escapes, so three quotes would end the text, and what follows would be read as commands."""
    return '"""' not in text


def modelfile(prompter: Prompter, model_file: str, context: int, min_p: float = 0) -> str:
    """Returns a Modelfile for Ollama.

    Ollama's templates are Go's, so this one is read off the real template: render it around markers, and cut.
    """

    def around(*roles: str) -> list[str]:
        text = prompter.render([{"role": role, "content": "\ue000"} for role in roles])
        text = text.removeprefix(prompter.tokenizer.bos_token) if adds_bos(prompter) else text  # llama.cpp adds it
        return [re.sub(r'\{\{|\{$|"""|"$', _go_string, piece) for piece in text.split("\ue000")]

    opening, *tails = around("user")
    after_answer = around("user", "assistant", "user")[2]
    try:
        before_system, after_system, *_ = around("system", "user")
        opening = (
            f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        )
    except InputError:  # the template takes no system prompt
        pass
    question = "".join("{{ .Content }}" + tail for tail in tails)
    answer = "{{ .Content }}" + after_answer
    turns = '{{ if eq .Role "user" }}' + question + '{{ else if eq .Role "assistant" }}' + answer + "{{ end }}"
    lines = [f"FROM ./{model_file}", f'TEMPLATE """{opening}{{{{ range .Messages }}}}{turns}{{{{ end }}}}"""']
    system = prompter.data.system
    if system and '"""' not in system and not system.endswith('"'):  # otherwise the template's default carries it
        lines.append(f'SYSTEM """{system}"""')
    for stop in (*(prompter.tokenizer.decode([token]) for token in prompter.stop_ids), *prompter.stop_texts):
        quote = '"""' if re.search('["\r\n]', stop) else '"'
        if fits_a_modelfile(stop):
            lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    if min_p:
        lines.append(f"PARAMETER min_p {min_p:g}")
    # As in held-out evaluation. Ollama's defaults would sample, and penalise the repeats that arithmetic needs.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context}"]
    return "\n".join(lines) + "\n"


def _go_string(match: re.Match[str]) -> str:
    return '{{ "' + "".join(f"\\x{ord(character):02x}" for character in match[0]) + '" }}'
