"""The number with which a reply concludes. It is the last one, unless the words around that say otherwise."""

import re
from collections.abc import Sequence
from fractions import Fraction

from grpo_lite.rewards.numbers import NUMBER, only_number, plain

Number = re.Match[str]

LOOK_BACK = 80  # characters before a number that are searched for the words that lead up to it

_SMALLER, _LARGER = "smaller|less|lower|fewer", "larger|bigger|greater|higher|more"
_ORDER = (
    r"(?:(?:is|comes|came) (?:the (?:next )?number (?:that comes )?|right |just |[a-z]+ly )?(?:before|after)"
    r"|precedes|follows|exceeds)"
)
_BEFORE_OBJECT = r" (?:that of )?(?:the )?(?:number )?\$?"
_THAN = re.compile(rf"\bthan{_BEFORE_OBJECT}$")
_IN_ORDER = re.compile(rf"\b{_ORDER}{_BEFORE_OBJECT}$")
_UNIT = re.compile(r" (?!(?:and|because|in|on|since)\b)[a-z]")
_COMPARISON = re.compile(
    rf"\$? (?:(?:is|are) (?:a |the |much |[a-z]+ly )?(?:{_SMALLER}|{_LARGER})(?: number)? than|{_ORDER})"
    + _BEFORE_OBJECT
)
_SAYS_SMALLER = re.compile(rf"{_SMALLER}|before|precedes")
_DOUBTS = re.compile(r"(?:n['’]t|\b(?:not|false|wrong|if|whether))\b[^.\n]*$", re.IGNORECASE)

# What stands between the numbers of "43 keys and 37 cups", or of "Ben is 43. Tom is 77".
_SIDE_BY_SIDE = re.compile(
    r"(?P<things>(?: [a-z]++){0,3}?)(?:,? (?:and|but|so|while|whereas) |[,;.]\s++|\n\s*+)(?P<lead>\w++ \w++ )?\$?"
)
_LAST_THINGS = re.compile(r"(?P<things> [a-z]++)(?: in total)?[.\s]*+\Z")


def closing_number(text: str, question: str) -> Number | None:
    numbers = list(NUMBER.finditer(text))
    if not numbers:
        return None
    if _is_compared_with(numbers[-1]):
        return _subject_of_comparison(numbers)
    if len(numbers) > 1 and _repeats_question(numbers[-2], numbers[-1], question):
        return None
    return numbers[-1]


def _value(number: Number) -> Fraction | None:
    return only_number(number[0])


def _before(number: Number) -> str:
    return number.string[max(0, number.start() - LOOK_BACK) : number.start()]


def _is_compared_with(number: Number) -> bool:
    """Whether it is only what something else is measured against. The 5 of "The break comes after 5 hours" is not."""
    has_unit = _UNIT.match(number.string, number.end())
    return bool(_THAN.search(_before(number)) or (_IN_ORDER.search(_before(number)) and not has_unit))


def _subject_of_comparison(numbers: Sequence[Number]) -> Number | None:
    """Returns the 10 of a closing "10 is smaller than 94", if that is true."""
    if len(numbers) < 2:
        return None
    *earlier, first, second = numbers
    subject, other = _value(first), _value(second)
    comparison = _COMPARISON.fullmatch(first.string, first.end(), second.start())
    if not comparison or subject is None or other is None or _DOUBTS.search(_before(first)):
        return None
    if earlier and _value(earlier[-1]) != subject:  # it may be only a check of that other number
        return None
    is_true = subject < other if _SAYS_SMALLER.search(comparison[0]) else subject > other
    return first if is_true else None


def _repeats_question(first: Number, last: Number, question: str) -> bool:
    """Whether the reply ends by setting one of the question's own numbers beside another, and chooses neither."""
    between = _SIDE_BY_SIDE.fullmatch(first.string, first.end(), last.start())
    if not between or _value(first) == _value(last):
        return False
    question, lead, first_lead = plain(question), between["lead"] or "", _before(first)
    if _value(last) not in map(_value, NUMBER.finditer(question)):
        return False
    # "Ben is 43 and Tom is 77": both have one verb, and the question too has "Tom is" before a number.
    have_one_verb = lead and lead.split()[-1:] == first_lead.split()[-1:]
    is_quoted = have_one_verb and re.search(rf"{lead}\$?\d", question)
    # "I have 43 keys and 37 cups": they count different things.
    things, last_things = between["things"], _LAST_THINGS.match(last.string, last.end())
    is_list = things and last_things and last_things["things"] not in things and first_lead.endswith(lead)
    return bool(is_quoted or is_list)
