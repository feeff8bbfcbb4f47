"""How one model's chat template writes the turns of an episode. It is all read off the template, by rendering."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from grpo_lite.base.errors import InputError
from grpo_lite.data.messages import Messages
from grpo_lite.data.prompts import Prompter, common_start
from grpo_lite.environments.calls import FORMATS, Call, CallFormat

Message = dict[str, Any]

MARK = "Zq7mark"  # text that no template holds
ESCAPE = "\ue001"  # stands for a control token's text while a template is rendered
ASKED: Message = {"role": "user", "content": "a"}


def call_message(content: str, calls: Sequence[Call]) -> Message:
    listed = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def _probe(name: str = "probe") -> Message:
    return call_message("", [(name, {"text": MARK})])


def with_tools(prompter: Prompter, schemas: list[dict[str, Any]]) -> Prompter:
    """Returns a prompter that shows the model these tools. A template that cannot gets `tools.jinja` put before it."""
    if not prompter.chats:
        raise InputError(
            "Tools need a chat template. Use an instruct model, or name a template with model.chat_template."
        )
    prompter = dataclasses.replace(prompter, tools=schemas)
    if not ChatFormat(prompter).knows_tools:
        preamble = Path(__file__).with_name("tools.jinja").read_text(encoding="utf-8").rstrip()
        prompter.tokenizer.chat_template = preamble + prompter.tokenizer.get_chat_template()
        prompter.tokenizer.response_template = None
        prompter = dataclasses.replace(prompter)  # with nothing cached
        if not ChatFormat(prompter).knows_tools:
            raise InputError(
                "The chat template shows neither tools nor a system prompt. Name another with model.chat_template."
            )
    return dataclasses.replace(
        prompter, stop_ids=tuple(sorted({*prompter.stop_ids, *ChatFormat(prompter).end_of_call()}))
    )


class ChatFormat:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.tokenizer = prompter, prompter.tokenizer

    def _render(self, messages: Messages, **options: Any) -> str:
        return self.prompter.apply_template([ASKED, *messages], **options)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @functools.cached_property
    def _opening(self) -> str:
        return self._render([], add_generation_prompt=True)

    @functools.cached_property
    def knows_tools(self) -> bool:
        names = [schema["function"]["name"] for schema in self.prompter.tools or ()]
        try:
            result = self._render([_probe(), {"role": "tool", "name": "probe", "content": MARK * 2}])
            return all(name in self._opening for name in names) and MARK * 2 in result and self._reads(_probe())
        except InputError:
            return False

    def _reads(self, probe: Message) -> bool:
        return self.parse(self._encode(self._written(probe)))[0].get("tool_calls") == probe["tool_calls"]

    @functools.cached_property
    def _format(self) -> CallFormat | None:
        """The one that reads back what the template writes."""
        written = self.prompter.decode(self._encode(self._written(_probe()))).rpartition("</think>")[2]
        for candidate in FORMATS:
            try:
                if candidate.parse(written, [])[1] == [("probe", {"text": MARK})]:
                    return candidate
            except ValueError:
                continue
        return None

    def end_of_call(self) -> set[int]:
        """Returns further stop tokens. Gemma 4 does not end its turn to call a tool: it opens the result."""
        ids, added = self._encode(self._written(_probe()).rstrip()), self.tokenizer.added_tokens_decoder
        return {ids[-1]} if ids[-1] in added and "response" in added[ids[-1]].content else set()

    def parse(self, tokens: Sequence[int], opening: str = "") -> tuple[Message, bool]:
        """Returns a turn as a message, and whether it holds a malformed call, which stays plain text."""
        text = opening + self.prompter.decode(tokens)
        thinking, closed, reply = text.rpartition("</think>")
        if not self.prompter.tools or "<think>" in reply:
            return call_message(text, []), False
        try:
            content, calls = self._parse_calls(tokens, reply)
            json.dumps(calls)  # Python's literals include sets and bytes, which no log could hold
        except (ValueError, TypeError, KeyError, RecursionError, MemoryError):
            return call_message(text, []), True
        return call_message(thinking + closed + content if calls else text, calls), False

    def _parse_calls(self, tokens: Sequence[int], reply: str) -> tuple[str, list[Call]]:
        if not getattr(self.tokenizer, "response_template", None):
            return self._format.parse(reply, self.prompter.tools or []) if self._format else (reply, [])
        known = [token for token in tokens if token < self.prompter.known_ids]
        parsed = self.tokenizer.parse_response(
            self.tokenizer.decode(known), prefix=self._opening, tools=self.prompter.tools
        )
        calls = [
            (call["function"]["name"], call["function"].get("arguments") or {})
            for call in parsed.get("tool_calls") or ()
        ]
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
            raise ValueError("a call needs a name and arguments")
        return parsed.get("content") or "", calls

    def _written(self, message: Message) -> str:
        """Returns what the model would have to write for this message."""
        whole = self._render([message])
        if (
            whole.startswith(self._opening)
            and (message.get("content") or "").strip()[:40] in whole[len(self._opening) :]
        ):
            return whole[len(self._opening) :]
        if not message.get("tool_calls"):  # the template rewrites past replies, as by cutting out their thinking
            return message["content"].removeprefix(self._opening[self._opening.rfind("<think>") :])
        header = self._render([{"role": "assistant", "content": MARK}]).partition(MARK)[0]
        return whole[len(common_start([whole, header])) :]

    def reply_tokens(self, message: Message) -> list[int]:
        """Tokenises a reply of a demonstration, up to its stop token."""
        text = self._written(message) if self.prompter.chats else message["content"]
        if any(call.get("function", call).get("name", "") not in text for call in message.get("tool_calls", ())):
            raise InputError("the chat template leaves out its tool calls; list those tools under rollout.tools")
        ids = self._encode(text)
        stop = next((at for at, token in enumerate(ids) if token in self.prompter.stop_ids), None)
        return ids[: stop + 1] if stop is not None else [*ids, *self._end_of_turn]

    @functools.cached_property
    def _end_of_turn(self) -> list[int]:
        ends = [*self.prompter.end_of_turn(), self.tokenizer.eos_token_id, *self.prompter.stop_ids]
        return [token for token in ends if token is not None][:1]

    def observation_tokens(
        self, messages: Messages, last_token: int, variables: dict[str, Any] | None = None
    ) -> list[int]:
        """Returns what the template puts between one turn of the model's, which ended in `last_token`, and its next."""
        if not self.prompter.chats:
            return self._as_text("".join(f"\n\n{message['content']}" for message in messages) + "\n\n")
        escaped: list[str] = []

        def escape(match: re.Match[str]) -> str:
            escaped.append(match[0])
            return f"{ESCAPE}{len(escaped) - 1}{ESCAPE}"

        safe = [
            {key: self._control.sub(escape, text) if isinstance(text, str) else text for key, text in x.items()}
            for x in messages
        ]
        turn = _probe(safe[0].get("name", "probe")) if messages[0]["role"] == "tool" else call_message(MARK, [])
        after = self._render([turn, *safe], **(variables or {}) | {"add_generation_prompt": True}).partition(MARK)[2]
        ids: list[int] = []
        for at, piece in enumerate(after.split(ESCAPE)):
            ids += self._as_text(escaped[int(piece)]) if at % 2 else self._encode(piece)
        # The end of the made-up turn goes, with its stop token if the model has written one.
        stop = next((at for at, token in enumerate(ids) if token in self.prompter.stop_ids), None)
        return ids if stop is None else ids[stop + (last_token in self.prompter.stop_ids) :]

    @functools.cached_property
    def _control(self) -> re.Pattern[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        texts = sorted((text for text in added if len(text.strip("▁ \t\n")) > 2), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, [*texts, ESCAPE])))

    @functools.cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(
            json.dumps(json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []})
        )

    def _as_text(self, text: str) -> list[int]:
        """Tokenises text with control tokens spelled out, so that the model does not read them as such."""
        return self._plain_tokenizer.encode(text, add_special_tokens=False).ids
