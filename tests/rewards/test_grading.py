"""Replies as models write them, graded as a person would. The right scores are model-labelled."""

import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_lite import rewards

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)

CASES = [  # reward, reply, gold, right score
    ("multiple_choice", "Choose the correct option:\nA) 12\nB) 14\nC) 16", "A", 0),
    ("multiple_choice", "Choose the correct option:\nA) 12\nB) 14\n\nAnswer: B", "B", 1),
    ("multiple_choice", "Answer: A\nB\nC\nD", "A", 0),
    ("multiple_choice", "Neither A nor B is correct.", "B", 0),
    ("multiple_choice", "The answer is A, but it could also be B.", "A", 0),
    ("multiple_choice", "The answer is A. Actually, B.", "A", 0),
    ("multiple_choice", r"\boxed{A} or B", "A", 0),
    ("multiple_choice", "The answer is C) Both A and B", "C", 1),
    ("multiple_choice", "The answer is B. A is too small.", "B", 1),
    *(("numeric_answer", rf"\boxed{{{x}}}", "5", 0) for x in (r"5\,\pi", r"-\,5", "5k", r"\text{at least } 5")),
    *(
        ("numeric_answer", x, "5", 0)
        for x in (r"-\boxed{5}", r"\boxed{5}\sqrt{3}", r"\boxed{5} or 4", r"It is -\(5\).")
    ),
    *(("numeric_answer", f"It is {x}.", "5", 0) for x in ("$4$ or $5$", "4, or maybe 5", "between 4 and 5", "3:5")),
    *(("numeric_answer", x, "5", 1) for x in ("Answer - 5", "| Total | 5 |", "__5__", r"\boxed{5 \mbox{ apples}}")),
    ("math_answer", r"\boxed{52_9}", "52_8", 0),
    ("math_answer", r"\boxed{5 \text{ million}}", "5", 0),
    ("math_answer", r"\boxed{x^2+3x=0}", "0", 0),
    ("math_answer", r"\boxed{\{2,4\}}", "(2,4)", 0),
    ("math_answer", r"The answer is $\frac13$, or maybe $\frac12$.", r"\frac12", 0),
    ("math_answer", r"\boxed{3√13}", r"3\sqrt{13}", 1),
    ("multiple_choice", "The correct answer is:\n\n**B) Venus**", "B", 1),
    ("multiple_choice", "**Answer**: B", "B", 1),
    ("multiple_choice", "Answer:\nB", "B", 1),
    ("multiple_choice", "Answer : B", "B", 1),
    ("multiple_choice", "Answer: $B$", "B", 1),
    ("multiple_choice", "The correct option is B.", "B", 1),
    ("multiple_choice", "B\n\nVenus is hottest.", "B", 1),
    ("multiple_choice", "<answer>The answer is B</answer>", "B", 1),
    ("multiple_choice", "B. Vitamin C", "B", 1),
    ("multiple_choice", "The answer is B, I think.", "B", 1),
    ("multiple_choice", "To answer I need the mass.\nAnswer: B", "B", 1),
    ("multiple_choice", r"\boxed{\textbf{(B) } 12}", "B", 1),
    ("multiple_choice", "So \\boxed{F = ma} holds.\nAnswer: B", "B", 1),
    ("multiple_choice", "Answer B is wrong; C is right.", "B", 0),
    ("multiple_choice", "To answer I need more facts.", "I", 0),
    ("multiple_choice", "#### Reasoning\nVenus is hottest.\n\\boxed{B}", "B", 1),
    ("exact_match", "#### Step 1\nIt is the capital.\n<answer>Paris</answer>", "Paris", 1),
    ("math_answer", "#### Step 1: Halve\nThe answer is $\\frac{1}{2}$.", "0.5", 1),
    ("math_answer", "### 1. $x > 0$\nFine.\n\\boxed{3}", "3", 1),
    ("numeric_answer", "### 3 Steps\nAdd.\n\\boxed{7}", "7", 1),
    ("numeric_answer", "I will use \\boxed{}. So \\boxed{42}", "42", 1),
    ("math_answer", "Fill in \\boxed{\\phantom{0}}. It is \\boxed{6}.", "6", 1),
    ("math_answer", r"\boxed{7}", r"The roots are $\boxed{3}$ and $\boxed{7}$.", 0),
    ("math_answer", r"\boxed{3, 7}", r"The roots are $\boxed{3}$ and $\boxed{7}$.", 1),
    ("math_answer", r"\boxed{3} and \boxed{7}", "3, 7", 1),
    ("math_answer", r"\boxed{4500}", "4.5e3", 1),
    ("math_answer", r"\boxed{3 \times 10^{-9}}", "3e-9", 1),
    ("math_answer", r"\boxed{0.0000001}", "0.0000003", 0),
    ("math_answer", r"Answer: 2\sqrt{3}", r"2\sqrt{3}", 1),
    ("math_answer", r"Answer: 2\sqrt{3}", "2", 0),
    ("math_answer", "<answer>There are 42 apples</answer>", "42", 1),
    ("numeric_answer", "答案是-5", "5", 0),
    ("numeric_answer", "答案是-5", "-5", 1),
    ("numeric_answer", r"\boxed{- 5}", "5", 0),
    ("numeric_answer", r"\boxed{- \frac{1}{2}}", "-0.5", 1),
    ("numeric_answer", r"\boxed{\frac12}", "0.5", 1),
    ("numeric_answer", r"\boxed{5!}", "5", 0),
    ("numeric_answer", r"\boxed{3 \times 3}", "3", 0),
    ("numeric_answer", r"So it is 2\sqrt{3}", "3", 0),
    ("exact_match", "Paris", ["Paris", "City of Light"], 1),
    ("math_answer", r"\boxed{4, 9}", ["4,9"], 1),
    ("exact_match", "Cafe\u0301", "Caf\u00e9", 1),
    ("exact_match", "a", "a*", 0),
    ("multiple_choice", "Answer: A planet that is hot.", "A", 0),
    ("multiple_choice", "The answer is a planet.", "A", 0),
    ("multiple_choice", "The answer is A because it is hot.", "A", 1),
    ("multiple_choice", "The answer is not B.", "B", 0),
    ("multiple_choice", "I would not choose B. The answer is C.", "C", 1),
    ("multiple_choice", "Answer B is wrong; C is right.", "C", 1),
    ("multiple_choice", "Option A: too cold.\nOption B: too hot.", "A", 0),
    ("multiple_choice", "A) 3\nB) 4\nC) 5", "A", 0),
    ("multiple_choice", "A\nB\nC", "C", 0),
    ("multiple_choice", "A or B is correct.", "B", 0),
    ("multiple_choice", "Answer: B. Or maybe C.", "B", 0),
    ("multiple_choice", "The answer is B, not C.", "B", 1),
    ("multiple_choice", "x = 12\nHence, option C", "C", 1),
    ("multiple_choice", "so 45\nanswer :c", "C", 1),
    ("multiple_choice", "The speed is 60 km/h.\nANSWER:D", "D", 1),
    ("multiple_choice", "So the time is 5 days.\nE", "E", 1),
    ("multiple_choice", "答案是B", "B", 1),
    ("multiple_choice", "It is rich in Vitamin C", "C", 0),
    ("numeric_answer", "The answer is 42!", "42", 1),
    ("numeric_answer", "So it is $5!$", "5", 0),
    ("numeric_answer", "It is 11 or 12", "12", 0),
    ("numeric_answer", "So 3 + 4 = 7.", "7", 1),
    ("numeric_answer", "Totals:\n- 5 apples", "5", 1),
    ("numeric_answer", "It is minus 5", "5", 0),
    ("numeric_answer", "He drove at 60 km/h", "60", 1),
    ("numeric_answer", r"So \( x = 18 \) dollars.", "18", 1),
    ("numeric_answer", r"It takes \[ 3 \text{ hours} \]", "3", 1),
    ("numeric_answer", r"\boxed{45^\circ}", "45", 1),
    ("numeric_answer", "It is 12 m².", "12", 1),
    ("numeric_answer", "<b>7</b>", "7", 1),
    ("numeric_answer", "#### 18 dollars\nThat took 3 steps.", "18", 1),
    ("numeric_answer", "#### Step 3", "3", 0),
    ("numeric_answer", "1.5", "1½", 1),
    ("numeric_answer", "2000000", "2 million", 1),
    ("numeric_answer", "10", "10³", 0),
    ("numeric_answer", r"\boxed{4.5 \times 10^{3}}", "4500", 1),
    ("math_answer", r"\boxed{5!}", "5", 0),
    ("math_answer", r"\boxed{- 5}", "5", 0),
    ("math_answer", r"\boxed{2t}", "2", 0),
    ("math_answer", r"So it is 2\sqrt{3}", "3", 0),
    ("math_answer", r"\boxed{3} \boxed{7} \boxed{8}", "3, 7", 0),
    ("math_answer", r"\boxed{3} \boxed{7}", "(3, 7)", 0),
    ("math_answer", r"\boxed{1} \boxed{250}", "1,250", 0),
    ("math_answer", "It is $3$ or $4$.", "4", 0),
    ("math_answer", r"\boxed{(2, 4)}", "(2,4)", 1),
    ("math_answer", r"\boxed{\frac{1}{3000000}}", r"\frac{1}{4000000}", 0),
    ("math_answer", r"\boxed{0.333333}", r"\frac{1}{3}", 1),
    ("math_answer", r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
    ("exact_match", "x2", "x²", 0),
    ("exact_match", "Work.\n#### Paris", "Paris", 1),
    ("exact_match", "[1, 2]", [1, 2], 1),
    ("numeric_answer", "The answer is 12 in total. I actually checked it 7 times.", "7", 0),
    ("numeric_answer", "His score went from 70 to 85.", "85", 1),
    ("numeric_answer", "In this case 5 are enough.", "5", 1),
    ("numeric_answer", "It is 77 degrees.", "77°F", 1),
    ("numeric_answer", "\\boxed{25^\\circ \\text{C}}", "25 degrees Celsius", 1),
    ("numeric_answer", "#### 25 degrees C", "25 °F", 0),
    ("numeric_answer", "#### €5", "$5", 0),
    ("numeric_answer", "#### 5 in", "5 cm", 0),
    ("math_answer", "\\boxed{\\frac{\\sin x}{\\cos x}}", "\\tan x", 1),
    ("math_answer", "\\boxed{x^3+3x^2+3x+1}", "(x+1)^3", 1),
    ("math_answer", "\\boxed{3:4}", "\\frac34", 1),
    ("numeric_answer", "The answer is 84 divided by 7.", "84", 0),
    ("numeric_answer", "The answer is 3 times 4, which is 12.", "12", 1),
    ("numeric_answer", "The answer is 12. Or 13.", "12", 0),
    ("numeric_answer", "Answer: 11\nAnswer: 12", "12", 0),
    ("numeric_answer", "The answer is 10? Let me recheck: 6 * 2 = 12.", "12", 1),
    ("numeric_answer", "The number aged 5 or older is 12.", "12", 1),
    ("numeric_answer", "#### 12 cents", "$12", 0),
    ("numeric_answer", "#### 5 hours", "5 km", 0),
    ("numeric_answer", "#### 5 kilometres", "5 km", 1),
    ("numeric_answer", "It is 84/7", "12", 0),
    ("numeric_answer", "Answer: 48 clips were sold in April. Half is 24, so 72.", "72", 1),
    ("numeric_answer", "On day 3, 7 are left.", "7", 1),
    ("numeric_answer", "\\boxed{3x+1=10}", "10", 0),
    ("numeric_answer", "\\boxed{m+n=293}", "293", 1),
    ("math_answer", "The answer is $5$ when $n = 3$.", "3", 0),
    ("math_answer", "The answer is $\\frac12$, attained at $x = 3$.", "\\frac12", 1),
    ("math_answer", "The final answer is:\n\n\\[\n18\n\\]", "18", 1),
    ("math_answer", "Answer: (-\\infty, 2) \\cup (3, \\infty)", "(-\\infty,2)\\cup(3,\\infty)", 1),
    ("math_answer", "\\boxed{[0, 100]}", "[0,100]", 1),
    ("math_answer", "\\boxed{25\\,\\mathrm{m^2}}", "25", 1),
    ("math_answer", "It is 25°C.", "25", 1),
    ("math_answer", "\\boxed{1024 = 2^{10}}", "1024", 1),
    ("math_answer", "\\boxed{\\sqrt{6^2+9^2}}", "3\\sqrt{13}", 0),
    ("math_answer", "\\boxed{\\sqrt3=\\sqrt2}", "\\sqrt2", 0),
    ("math_answer", "The answer cannot be $\\sqrt2$.", "\\sqrt2", 0),
    ("math_answer", "\\boxed{\\frac{1}{2006!}}", "\\frac{1}{2004!}", 0),
    ("math_answer", "\\boxed{10\\%}", "10", 1),
    ("math_answer", "\\boxed{1+x^2+2x}", "(x+1)^2", 1),
    ("math_answer", "\\boxed{\\frac{2}{4}}", "\\frac12", 1),
    ("math_answer", "\\boxed{5 \\text{ cm}^3}", "5 \\text{ cm}^2", 0),
    ("multiple_choice", "\\boxed{\\textbf{(C)}\\ 12}", "C", 1),
    ("exact_match", "```\nParis\n```", "Paris", 1),
    ("exact_match", "<answer>...</answer>", "...", 1),
    ("exact_match", "<answer>] }</answer>", "> ]", 0),
]


@pytest.mark.parametrize(("name", "reply", "gold", "score"), CASES, ids=lambda value: str(value)[:30])
def test_cases(name, reply, gold, score):
    assert getattr(rewards, name)([reply], [gold]) == [score]


def test_the_question_is_no_answer_even_rearranged_but_a_word_from_it_is():
    replies = [r"\boxed{ab+5b+2a+10}", r"\boxed{ab+2a+5b+10}", r"\boxed{(b+2)(a+5)}"]
    assert rewards.math_answer(replies, ["(a+5)(b+2)"] * 3, ["Factor $ab+5b+2a+10$."] * 3) == [0, 0, 1]
    assert rewards.math_answer([r"\boxed{east}"], [r"\text{east}"], ["North or east?"]) == [1]
    assert rewards.math_answer([r"\boxed{x=5}"], ["5"], ["Solve $10x = 50$."]) == [1]
    assert rewards.math_answer([r"\boxed{x^2=2}"], ["2"], ["How many roots has $x^2 = 2$?"]) == [0]


SMALLER, BEFORE = "Which is smaller, 94 or 10?", "Which number comes before 88?"
AGES, THINGS = "Ben is 43 and Tom is 77. What is the higher age?", "I have 43 keys and 37 cups. How many cups?"
CLOSINGS = [  # question, reply, the one number that it earns
    (SMALLER, "The answer is that 94 is smaller than 10.", None),
    (SMALLER, "$94$ is smaller than $10$.", None),
    (SMALLER, "The number 10 is larger than the number 94.", None),
    (SMALLER, "It is smaller than 94.", None),
    (SMALLER, "10 is not smaller than 94.", None),
    (SMALLER, "10 is smaller than 94.", 10),
    (SMALLER, "**10** is less than **94**.", 10),
    (SMALLER, "$10$ is smaller than $94$.", 10),
    (SMALLER, "94 is greater than 10, so the smaller one is 10.", 10),
    (SMALLER, "It is 10, because 10 is less than 94.", 10),
    (SMALLER, "It is 10, because 94 is larger than 10.", None),
    (SMALLER, "94 is smaller than 10 because 94 is less than 10.", None),
    (SMALLER, "10 is smaller than 94 because 10 has fewer tens.", 10),
    (SMALLER, "I don't think 94 is larger than 10.", None),
    (SMALLER, "Let us check whether 10 is smaller than 94.", None),
    (SMALLER, "10 exceeds 94.", None),
    (SMALLER, "The larger number is 94. The smaller number is 10.", 10),
    (SMALLER, "Of 94 and 10, the smaller is 10.", 10),
    (BEFORE, "88 comes before 87.", None),
    (BEFORE, "88 is the number that comes before 87.", None),
    (BEFORE, "88 precedes 87 in the sequence.", None),
    (BEFORE, "87 comes right before 88.", 87),
    (BEFORE, "The number that comes before 88 is 87.", 87),
    (AGES, "Ben is 43 and Tom is 77.", None),
    (AGES, "Tom is 43 and Ben is 77.", None),
    (AGES, "Ben is 43, so Tom is 77.", None),
    (AGES, "Tom is 77. Ben is 43.", None),
    (AGES, "The higher age is 43 and Tom is 77.", None),
    (AGES, "Ben is 43 and Tom is 77. Ben is 43 and Tom is 77.", None),
    (AGES, "Ben is 43 and Tom is 77. The higher age is 77.", 77),
    (AGES, "Ben is 43, so the higher age is 77.", 77),
    (THINGS, "There are 43 cups and 37 keys.", None),
    (THINGS, "43 keys\n37 cups", None),
    (THINGS, "There are 37 cups.", 37),
    ("Sales were 45 in 2020 and 50 in 2021. And in 2020?", "In 2020, sales were 45.", 45),
    ("Share 14 apples among 3 people. How many are left?", "Each gets 4 apples, and 2 apples are left.", 2),
    ("Tom has 2 cats, 3 dogs and 5 fish. How many have fur?", "He has 2 cats and 3 dogs, which makes 5 pets.", 5),
    ("How long until the break?", "The break comes after 5 hours.", 5),
    ("Tom had 10 apples and gave away 5 apples. How many now?", "Tom had 10 apples and now has 5 apples.", 5),
    ("A box holds 6 eggs. How many boxes for 36 eggs?", "To pack 36 eggs, she needs 6 boxes.", 6),
    (AGES, "Among the 2 people, the oldest is 77 years old.", 77),
    ("What is $2^{10}$ mod 7?", "The cycle length is $3$. The remainder is $2$.", 2),
]


@pytest.mark.parametrize("name", ["numeric_answer", "math_answer"])
@pytest.mark.parametrize(("question", "reply", "earned"), CLOSINGS)
def test_a_number_is_not_the_answer_merely_for_coming_last(name, question, reply, earned):
    golds = re.findall(r"\d+", reply)
    for prompt in (question, [{"role": "user", "content": question}]):
        scores = getattr(rewards, name)([reply] * len(golds), golds, prompts=[prompt] * len(golds))
        assert scores == [int(gold) == earned for gold in golds]


@pytest.mark.parametrize("prompt", [None, [], [{"from": "human", "value": AGES}], [{"role": "user"}]])
def test_numeric_answer_takes_a_prompt_of_any_shape(prompt):
    assert rewards.numeric_answer(["Of the 2, the older is 77."], [77], prompts=[prompt]) == [1]


@seeded
@given(st.integers(-99, 999), st.integers(-99, 999), st.sampled_from(["smaller", "less", "greater", "higher"]))
def test_a_comparison_earns_its_subject_only_if_it_is_true(subject, other, word):
    is_true = subject < other if word in ("smaller", "less") else subject > other
    assert rewards.numeric_answer([f"{subject} is {word} than {other}."] * 2, [subject, other]) == [is_true, 0]


def test_normalising_keeps_signs_and_decimal_points():
    assert rewards.exact_match(["5", "314", "The U.S."], ["-5", "3.14", "US"], normalize=True) == [0, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "#### Step 1\nAdd.",
        "#### Reasoning\nAdd.",
        r"\boxed{}",
        r"\boxed{\phantom{0}}",
        "<answer>...</answer>",
        r"\boxed{\text{your answer}}",
    ],
)
def test_headings_and_placeholders_are_no_answers(text):
    assert rewards.answer_format([text, text + "\n\\boxed{7}"]) == [0, 1]
    for reward in (rewards.numeric_answer, rewards.exact_match, rewards.math_answer):
        assert reward([text + "\n\\boxed{7}"], ["7"], strict=True) == [1]
    assert rewards.countdown([text + "\n\\boxed{3+4}"], [[3, 4]], [7]) == [1]


OPENINGS = st.sampled_from(["", "### 2 Steps\nFirst add 3.\n", "I will use \\boxed{}.\n", "<think>\\boxed{1}</think>"])
PLACES = st.sampled_from(
    ["\\boxed{X}", "$\\boxed{X}$.", "<answer> X </answer>", "#### X", "The answer is X.", "Answer: X"]
)
DECORATIONS = st.sampled_from(
    ["X", "**X**", "$X$", "\\text{X}", "\\mathbf{X}", "x = X", "X apples", "X \\text{ cm}", "\\(X\\)"]
)
SPELLINGS = st.sampled_from(["{:.2f}", "{:,.2f}", "{:.12e}", "{:.4f}"])
NUMBERS = st.integers(-(10**7), 10**7).map(lambda cents: Fraction(cents, 100))


def spelled(number, spelling, *wrappers):
    text = spelling.format(float(number))
    for wrapper in wrappers:
        text = wrapper.replace("X", text)
    return text


@seeded
@given(OPENINGS, NUMBERS, SPELLINGS, DECORATIONS, PLACES)
def test_a_decorated_number_keeps_its_score_and_earns_no_other(opening, number, spelling, decoration, place):
    if place.startswith("####") and not decoration.startswith(("X", "*", "$")):
        place = "#### Answer: X"
    text = opening + spelled(number, spelling, decoration, place)
    others = {-number, number + Fraction(1, 100), number * 10, Fraction(int(number)), Fraction(3), Fraction(1)} - {
        number
    }
    assert rewards.numeric_answer([text] * (1 + len(others)), [number, *others]) == [1] + [0] * len(others)


OPERATIONS = [
    "- X",
    "X!",
    "\\sqrt{X}",
    "2\\sqrt{X}",
    "X\\sqrt{2}",
    "X^2",
    "2^{X}",
    "X\\pi",
    "X \\times X",
    "X + X",
    "\\frac{y}{X}",
    "\\frac{X}{y}",
]
OPERATIONS += ["-(X)", "Xx", "y/X", "y > X", "y \\le X", "\\pm X", "\\log X", "√X", "X²", "X - y", "y + X", "X million"]


@seeded
@given(st.integers(4, 999), st.sampled_from(OPERATIONS), st.sampled_from(["X", "**X**", "$X$"]), PLACES)
def test_no_operator_is_dropped_under_any_decoration(number, operation, decoration, place):
    if operation == "X!" and place[0] in "TA":  # in a sentence, that is an exclamation
        decoration = "$X$"
    assert rewards.numeric_answer([spelled(number, "{:.0f}", operation, decoration, place)], [number]) == [0]


@settings(seeded, max_examples=100)
@given(st.integers(1, 99), st.integers(-20, 20), st.sampled_from(["{}e{}", "{} \\times 10^{{{}}}"]), PLACES)
def test_scientific_notation_at_any_size(digits, exponent, spelling, place):
    text = place.replace("X", spelling.format(digits, exponent))
    golds = [f"{digits}e{exponent}", f"{digits + 1}e{exponent}", f"{digits}e{exponent - 1}"]
    assert rewards.numeric_answer([text] * 3, golds) == rewards.math_answer([text] * 3, golds) == [1, 0, 0]


LETTERS = st.sampled_from("ABCDEFGHIJ")
CHOICES = st.sampled_from(["X", "(X)", "**X**", "$X$", "X) Venus", "\\textbf{(X)}", "option X", "[X]", "X. Vitamin K"])
INTRODUCTIONS = PLACES | st.sampled_from(
    ["X", "**Final answer**:\n\nX", "The correct choice is X", "I choose X", "ANSWER : X"]
)


@seeded
@given(LETTERS, CHOICES, INTRODUCTIONS)
def test_a_decorated_choice_keeps_its_score_and_earns_no_other(letter, decoration, place):
    text = place.replace("X", decoration.replace("X", letter))
    assert rewards.multiple_choice([text] * 10, list("ABCDEFGHIJ")) == [other == letter for other in "ABCDEFGHIJ"]


@seeded
@given(
    st.lists(LETTERS, min_size=2, max_size=2, unique=True),
    st.sampled_from([" or ", ", ", "/", " and ", ", or maybe "]),
    st.sampled_from(["X", "(X)", "**X**", "option X"]),
    INTRODUCTIONS,
)
def test_naming_two_choices_never_pays(letters, joint, decoration, place):
    text = place.replace("X", joint.join(decoration.replace("X", letter) for letter in letters))
    assert rewards.multiple_choice([text] * 2, letters) == [0, 0]
