"""The number with which a reply concludes. It is the last one, unless the words around that say otherwise."""

import re
from collections.abc import Sequence
from fractions import Fraction

from grpo_lite.rewards.numbers import NUMBER, only_number, plain

Number = re.Match[str]

LOOK_BACK = 80  # characters before a number that are searched for the words that lead up to it

# A closing reason. One with an `=` is left alone: it is a calculation, and ends in its result.
_REASON = re.compile(r"[$%]?(?: [a-z]++){0,2}?,? (?:because|since) (?:[^.\n=]|\.\d){1,200}+\.?\s{0,9}+\Z")
_ORDER = (
    r"(?:(?:is|comes|came) (?:the (?:next )?number (?:that comes )?|right |just |[a-z]+ly )?(?:before|after)"
    r"|precedes|follows)"
)
_THAN = re.compile(r"\bthan (?:that of )?(?:the number )?\$?$")
_IN_ORDER = re.compile(rf"\b{_ORDER} (?:the number )?\$?$")
_COUNTED_NOUN = re.compile(r"\$? (?!(?:and|but|in|is|on|whereas|while)\b)[a-z]")
_SMALLER, _LARGER = "smaller|less|lower|fewer", "larger|bigger|greater|higher|more"
_COMPARISON = re.compile(
    rf"\$? (?:(?:is|are) (?:a |the |much |[a-z]+ly )?(?:{_SMALLER}|{_LARGER})(?: number)? than|{_ORDER})"
    r" (?:the number )?\$?"
)
_SAYS_SMALLER = re.compile(rf"{_SMALLER}|before|precedes")
_JOINS = re.compile(r"[,;.\n]|\b(?:and|but|while|whereas)\b")
_CONCLUDES = re.compile(r"=|\b(?:so|therefore|thus|hence|answer|which|making|leaving|total (?:of|is))\b", re.IGNORECASE)


def closing_number(text: str, question: str) -> Number | None:
    if not (numbers := list(NUMBER.finditer(text))):
        return None
    for place, number in enumerate(numbers[:-1]):
        if _REASON.match(text, number.end()):
            # "22, because 22 > 21" means 22. "7, since 2 are left" could mean either number.
            return number if _value(number) in map(_value, numbers[place + 1 :]) else None
    if _is_compared_with(numbers[-1]):
        # "10 is smaller than 94" is about 10. After other numbers, such a sentence may be only a check.
        return numbers[0] if len(numbers) == 2 and _is_true_comparison(*numbers) else None
    return None if _restates(numbers, question) else numbers[-1]


def _value(number: Number) -> Fraction | None:
    return only_number(number[0])


def _before(number: Number) -> str:
    return number.string[max(0, number.start() - LOOK_BACK) : number.start()]


def _has_noun(number: Number) -> bool:
    return bool(_COUNTED_NOUN.match(number.string, number.end()))


def _is_compared_with(number: Number) -> bool:
    """Whether it is only what something else is measured against. The 5 of "The break comes after 5 hours" is not."""
    return bool(_THAN.search(_before(number)) or (_IN_ORDER.search(_before(number)) and not _has_noun(number)))


def _is_true_comparison(first: Number, second: Number) -> bool:
    comparison = _COMPARISON.fullmatch(first.string, first.end(), second.start())
    subject, other = _value(first), _value(second)
    if not comparison or subject is None or other is None:
        return False
    return subject < other if _SAYS_SMALLER.search(comparison[0]) else subject > other


def _restates(numbers: Sequence[Number], question: str) -> bool:
    """Whether the reply ends by setting one of the question's own numbers beside another, and chooses neither.

    "Ben is 43 and Tom is 77" does, and so does "I have 43 keys and 37 cups".
    """
    if len(numbers) < 2:
        return False
    first, last = numbers[-2:]
    between = first.string[first.end() : last.start()]
    have_same_lead = _before(first).lower().split()[-1:] == _before(last).lower().split()[-1:]
    are_alike = have_same_lead or (_has_noun(first) and _has_noun(last))
    if not are_alike or not _JOINS.search(between) or _CONCLUDES.search(between):
        return False
    values = list(map(_value, numbers))
    if values[-2] == values[-1] or values.count(values[-1]) > values.count(values[-2]):  # it comes back to that one
        return False
    return values[-1] in map(_value, NUMBER.finditer(plain(question)))
