"""`{column}` in `data.template`. Braces that name no column stay as they are, and so do a LaTeX command's."""

import re
from collections.abc import Callable

_BRACES = re.compile(r"(\\[a-zA-Z]++(?:\{(?!prompt\})[^{}]*+\})++)|\{([^\W\d][\w .-]{0,80}+)\}")


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in _BRACES.findall(template) if name))


def fill(template: str, text_of: Callable[[str], str | None]) -> str:
    """Fills in the placeholders in one pass, so that braces in a cell are never filled in."""

    def replace(match: re.Match[str]) -> str:
        text = text_of(match[2]) if match[2] else None
        return match[0] if text is None else text

    return _BRACES.sub(replace, template)
