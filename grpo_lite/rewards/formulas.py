"""Formulas in a reply, before any mathematics is done: which one it states, and whether that is worked out."""

import re
from fractions import Fraction

from grpo_lite.rewards.answers import MAX_ANSWER
from grpo_lite.rewards.closing import closing_number
from grpo_lite.rewards.numbers import NUMBER, only_number, stated_number
from grpo_lite.rewards.prose import CLAIM, CLAUSE_END, number_in_prose

# Work that is still to be done: a function, or arithmetic on two plain numbers.
_OPERATION = re.compile(
    r"(?<![a-z])(?:int|sum|prod|lim|gcd|lcm|[dt]?binom|choose|log|ln|(?:arc)?(?:sin|cos|tan)|sec|csc|cot|det|max|min"
    r"|[lr]floor|[lr]ceil|[pb]?mod)(?![a-z])|(?<=[\d)])!|frac\{d\}"
    r"|(?<![\w.^_/])\d++(?:\.\d++)? ?(?:[-+*×÷]|\\(?:times|cdot|div)) ?\d++(?:\.\d++)?(?! ?[\\^(a-z√π/])"
)
_COMMAND = re.compile(r"\\(?:sqrt|[dt]?frac|pi|times|cdot)")
_EQUALS = re.compile(r"(?<![<>!])=|\\approx|≈")
_PLAIN_NUMBER = re.compile(r"\\[dt]?frac ?\{?\d++\}?\{?\d*+\}?|\d++(?:[./]\d++)?")
_ANOTHER = re.compile(r"[, ]*+(?:(?:or|and|to)(?: maybe| perhaps)? ?)?(?=[$\d]|\\\()")  # after a formula
_FORMULA = re.compile(
    r"\$\$([^$]{1,300}+)\$\$|\$([^$\n]{1,300}+)\$(?!\d)|\\[(\[]((?:(?!\\[()\[\]]).){1,300}+)\\[)\]]", re.DOTALL
)


def formula_in_prose(text: str, cut_off: bool, question: str = "") -> str | None:
    """Returns what follows the last "the answer is", or else the last formula or number; or a bare formula."""
    text = text[-MAX_ANSWER:]
    if claims := list(CLAIM.finditer(text)):
        rest = text[claims[-1].end() :]
        if (formula := _FORMULA.match(rest)) and not _ANOTHER.match(rest, formula.end()):
            return _inside(formula).strip().removesuffix(".")
        (clause, *more), sentence = CLAUSE_END.split(rest, maxsplit=1), re.split(r"\.(?:\s|$)|\n", rest)[0].strip("* ")
        if formula or (cut_off and not more):
            return None
        for said in (sentence, clause.strip("*. ")):
            if not NUMBER.fullmatch(said) and (_is_formula(said) or said.isalpha()):
                return said
        if "$" not in clause and "\\(" not in clause:
            return number_in_prose(text, cut_off, question)
        text = clause
    elif cut_off:
        return None
    text = text.strip("*. \n")
    if (formulas := list(_FORMULA.finditer(text))) and not re.search(r"\d", text[formulas[-1].end() :]):
        in_words = _FORMULA.sub(_inside, text)
        if _inside(formulas[-1]).strip().isdecimal() and not _closes_with_last_number(in_words, question):
            return number_in_prose(in_words, question=question)  # such as "$10$ is smaller than $94$"
        before = text[: formulas[-1].start()]
        another = _ANOTHER.match(text, formulas[-2].end()) if len(formulas) > 1 else None
        hedged = another and another.end() == len(before)
        denied = re.search(r"(?:(?:not|n't)(?: be| equal)?|\bthan) $", before[-20:])
        return None if denied or hedged else _inside(formulas[-1])
    return text if _is_formula(text) else number_in_prose(text, question=question)


def _closes_with_last_number(text: str, question: str) -> bool:
    number = closing_number(text, question)
    return number is not None and not NUMBER.search(text, number.end())


def _inside(formula: re.Match[str]) -> str:
    return "".join(filter(None, formula.groups()))


def _is_formula(text: str) -> bool:
    return "\n" not in text and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}+(?!\()|[^\x00-\u2fff]", text)


def is_worked_out(gold: str, candidate: str, question: str) -> bool:
    """Whether the candidate is as far along as the gold answer. A question equals its answer, but is not one."""
    gold, result = (_EQUALS.split(text)[-1] for text in (gold, candidate))
    asked = ["".join(formula) for formula in _FORMULA.findall(question)]
    if re.match(r"\s*[^=\s]\s*[^=\s].*=", candidate) and _bare(candidate) in map(_bare, asked):
        return False
    if as_number(gold) is not None and not re.fullmatch(r"\s*(10\^\{?-?\d+\}?|.*\\over.*|\d+:\d+)\s*", result):
        return stated_number(candidate if "=" in candidate else result) is not None or (
            "=" in candidate and only_number(result) is None and _EQUALS.split(candidate)[0].strip() == gold.strip()
        )

    def operations(text: str) -> set[str]:
        found = (re.sub(r"[\d. ]|^[dt](?=binom)", "", x).replace("ln", "log") for x in _OPERATION.findall(text))
        return {re.sub("^(cos|tan|sec|csc|cot)$", "sin", x) for x in found}

    def symbols(text: str) -> list[str]:
        return sorted(re.findall(r"\w", _bare(text)))

    is_quoted = len(_bare(result)) > 3 and _bare(result) in _bare(question) and _bare(gold) not in _bare(question)
    formulas = list(map(symbols, asked))
    is_rearranged = len(symbols(result)) > 3 and symbols(result) in formulas and symbols(result) != symbols(gold)
    wanted, given = (len(_PLAIN_NUMBER.findall(text)) for text in (gold, result))
    is_hedged = re.search(r"\bor\b", candidate) and not re.search(r"\bor\b|,|\\cup|\\pm", gold)
    is_longer = given >= max(2 * wanted, wanted + 2) and not re.search("[a-hj-z]", _COMMAND.sub("", gold))
    return operations(result) <= operations(gold) and not (is_quoted or is_rearranged or is_longer or is_hedged)


def constant_sides(candidate: str) -> list[str]:
    """Returns what an equation says its last side equals, where that has no variable."""
    return [side for side in candidate.split("=")[:-1] if not re.search(r"[a-zA-Z<>!,]|^\s*$", _COMMAND.sub("", side))]


def _bare(text: str) -> str:
    return re.sub(r"\s|[{}$]|\\(?:left|right|text[a-z]{0,2}|[,!])|(?<=\\)[dt](?=frac)", "", text).casefold()


def as_number(gold: str) -> Fraction | None:
    return None if re.search(r"[(\[]", gold) else only_number(gold)  # (2,100) is a pair
