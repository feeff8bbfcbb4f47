"""The number that a reply states in prose, where it has marked none."""

import re

from grpo_lite.rewards.closing import closing_number
from grpo_lite.rewards.numbers import NUMBER, plain, stated_value
from grpo_lite.rewards.units import unit_after

CLAIM = re.compile(
    r"(?:\banswer(?: to [^.\n:]{1,60}?)?(?: is\b| (?:would|must|will|should) be\b|\**+ ?[:=])"
    r"|答案[是为:：])[\s:*]{0,9}+",
    re.IGNORECASE,
)
_LEAD = re.compile(r"(?:[$*~≈ ]|\\\[|\\approx|[a-z] ?=|(?:about|approximately|exactly|therefore|then|thus),? ){0,8}+")
CLAUSE_END = re.compile(r"[.!?](?:\s|$)|[\n;]| \(|,? (?:because|since|as|which|when|not)\b")
_GOES_ON = re.compile(r"=|\b(?:so|therefore|thus|hence|total)\b.*\d")
_RETRACTED = re.compile(r"^\?|[.!,\n] ?(?:but |oh,? )?(?:wait|actually|correction|oops|no,)|mistake|recheck", re.I)
_BETWEEN_GUESSES = re.compile(
    r"[ ,;]++(?:(?:and|to|through) )?\$?|[^.\n=]{0,30}(?:\bor|\. Or)(?: \w+ly| maybe| perhaps)?,? \$?"
)
_ASIDE = re.compile(r"(?<=[\w%$]) \((?=[^()]{0,80}?[a-z]{3})[^()=]{1,80}+\)(?=[.!\s]*+\Z)")


def number_in_prose(text: str, cut_off: bool = False, question: str = "") -> str | None:
    """Returns the number that is said to be the answer, or else the closing one, with its unit.

    The last number of a reply that was cut off is only where it happened to be.
    """
    text = plain(re.sub(r"<<[^<>]{1,80}+>>", "", text))  # without GSM8K's notes for a calculator
    claims = list(filter(None, map(_claimed, list(CLAIM.finditer(text))[-8:])))
    if len({stated_value(claim) for claim in claims}) > 1:
        return None
    found = claims[-1] if claims else None if cut_off else closing_number(_ASIDE.sub("", text), question)
    if not found or (value := stated_value(found)) is None or _is_one_of_several(found):
        return None
    rest = found.string[found.end() :]
    return f"{value} {unit_after(rest) or 'dollars' * bool('$' in found[0] and '$' not in rest[:12])}".strip()


def _claimed(claim: re.Match[str]) -> re.Match[str] | None:
    """Returns the number of "the answer is 7", unless the reply works on from there or takes it back."""
    text, lead = claim.string, _LEAD.match(claim.string, claim.end())
    if not lead or not (number := NUMBER.match(text, lead.end())) or stated_value(number) is None:
        return None
    rest = text[number.end() :]
    clause = CLAUSE_END.split(rest[:200], maxsplit=1)[0]
    # After "Answer:", a sentence or a numbered list is the start of the working.
    opens_working = ":" in claim[0] and (len(clause.split()) > 3 or re.match(r"[.)] \w.*\n\s*2[.)] ", rest))
    return None if opens_working or _GOES_ON.search(clause) or _RETRACTED.search(rest) else number


def _last(text: str) -> re.Match[str] | None:
    return next(reversed(list(NUMBER.finditer(text))), None)


def _is_one_of_several(number: re.Match[str]) -> bool:
    """Whether it stands in a list or a range of numbers."""
    text, start, end = number.string, *number.span()
    if (later := NUMBER.search(text, end, end + 60)) and _BETWEEN_GUESSES.fullmatch(text, end, later.start()):
        return not re.match(r", \d+ [a-z]", text[end:])
    if not (earlier := _last(text[max(0, start - 60) : start])) or earlier[0] == number[0]:
        return False
    between, opens_line = earlier.string[earlier.end() :], earlier.string[: earlier.start()][-1:] in ("", "\n")
    begins_a_clause = between.strip("$") == ", " and re.match(r" [a-z]", text[end:])  # "On day 3, 7 are left."
    is_change = " to " in between and re.search(r"(?i)\b(?:from|round\w*) $", earlier.string[: earlier.start()])
    if begins_a_clause or is_change:
        return False
    return bool(_BETWEEN_GUESSES.fullmatch(between) or (opens_line and between.isspace()))
