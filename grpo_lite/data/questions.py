"""When two rows ask the same question, so that training on one keeps the other from counting as held out.

Case, spacing, punctuation and Unicode form make no difference. A number, a sign or an operator does.
"""

import hashlib
import json
import re
import unicodedata

import regex

from grpo_lite.data.messages import Messages

_ALIKE = str.maketrans("‐‑‒–—−×·⋅÷’′", "------***/''")
_RAISED = re.compile("[⁰¹²³⁴-⁻ⁿⁱ]+")  # NFKC would make x² and x2 the same
_PUNCTUATION = regex.compile(
    r"""
      (?<!\d)[.,](?!\d) | (?<=\d)[.,](?!\d) | (?<=[\p{L},.])[.,] | (?<=\d),(?=\d{3}(?!\d))  # but not a decimal mark
    | (?<![\d)])!(?!=)                    # but not a factorial, or !=
    | :(?!\s?\d) | (?<!\d\s?):            # but not a ratio or a time
    | (?<=\p{L}{2}\s?)-+(?=\s?\p{L}{2})   # a hyphen or dash between words
    | '(?!'*\()                           # but not the prime of f'(x)
    | [;?"`\p{Pi}\p{Pf}\p{Cf}¿¡。、؟।「」]
    """,
    regex.VERBOSE,
)
_SPACE_BESIDE_A_NON_DIGIT = re.compile(r"(?<!\d) | (?!\d)")


def question_of(prompt: str | Messages, with_system: bool, task: str = "") -> str:
    """Returns a hash of what the model is asked, the same whether that is stored as text or as a chat."""
    if not isinstance(prompt, str):
        asked = (message for message in prompt if with_system or message["role"] not in ("system", "developer"))
        prompt = " ".join(x["content"] + (json.dumps(x["tool_calls"]) if "tool_calls" in x else "") for x in asked)
    return hashlib.blake2b((_essentials(prompt) + task).encode(), digest_size=8).hexdigest()


def _essentials(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0>", text)).translate(_ALIKE)
    words = " ".join(_PUNCTUATION.sub(_gap, text.casefold()).split())
    return _SPACE_BESIDE_A_NON_DIGIT.sub("", words)


def _gap(match: "regex.Match[str]") -> str:
    """A comma within a number, as in 1,250, leaves no gap."""
    before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
    return "" if match[0] == "," and before.isdigit() and after.isdigit() else " "
