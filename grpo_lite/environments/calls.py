"""Reading tool calls out of a reply, in each family's format. A parser raises ValueError at a malformed call."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Call = tuple[str, dict[str, Any]]  # a name, and its arguments
Schemas = list[dict[str, Any]]


@dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str  # empty if a call is the whole reply
    read: Callable[[str, Schemas], list[Call]]  # what stands between the two

    def parse(self, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """Returns the text before the first call, and the calls."""
        if not self.closing:
            reply = reply.removeprefix("<|python_tag|>")
            return ("", self.read(reply, schemas)) if reply.lstrip().startswith(self.opening) else (reply, [])
        text, *bodies = reply.split(self.opening)
        if not all(self.closing in body for body in bodies):
            raise ValueError("a call is not closed")
        calls = [call for body in bodies for call in self.read(body.partition(self.closing)[0], schemas)]
        return text.rstrip() if calls else text, calls


def _json(body: str, _: Schemas) -> list[Call]:
    value = json.loads(body, strict=False)
    arguments = value.get("arguments", value.get("parameters", {})) if isinstance(value, dict) else None
    if not isinstance(arguments, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name and arguments")
    return [(value["name"], arguments)]


def _tags(body: str, schemas: Schemas) -> list[Call]:
    """Parses Qwen3.5's calls. Every value is text, so the schema says which are meant as something else."""
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", body, re.DOTALL)):
        raise ValueError("no function")
    functions = (schema["function"] for schema in schemas if schema["function"]["name"] == call[1])
    known = next((function.get("parameters", {}).get("properties", {}) for function in functions), dict[str, Any]())
    arguments = {}
    for part in call[2].split("<parameter=")[1:]:
        name, _, rest = part.partition(">")
        text, closed, _ = rest.rpartition("</parameter>")
        if not closed:
            raise ValueError("a parameter is not closed")
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[name] = text if "string" in known.get(name, {}).get("type", "string") else _literal(text)
    return [(call[1], arguments)]


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def _python(body: str, _: Schemas) -> list[Call]:
    """Parses LFM2's calls, a list in Python's syntax. It is never run."""
    try:
        tree = ast.parse(body.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    calls = []
    for node in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            raise ValueError("not a call with named arguments")
        calls.append((node.func.id, {str(x.arg): ast.literal_eval(_JsonNames().visit(x.value)) for x in node.keywords}))
    return calls


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))  # true, false and null


def _gemma(body: str, _: Schemas) -> list[Call]:
    """Parses Gemma 4's calls: JSON with bare keys, and a token of its own for a quote."""
    if not (call := re.fullmatch(r"call:([\w.-]+)(\{.*\})\s*", body, re.DOTALL)):
        raise ValueError("no call")
    pieces = call[2].split('<|"|>')
    outside = [re.sub(r"(?<=[{,])\s*+(\w++):", r'"\1":', piece) for piece in pieces]
    return [(call[1], json.loads("".join(json.dumps(x) if at % 2 else outside[at] for at, x in enumerate(pieces))))]


FORMATS = (
    CallFormat("<tool_call>", "</tool_call>", _json),  # Qwen2.5, Qwen3, SmolLM3, and ours
    CallFormat("<tool_call>", "</tool_call>", _tags),
    CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _python),
    CallFormat("<|tool_call>", "<tool_call|>", _gemma),
    CallFormat('{"name"', "", _json),  # Llama 3
)
