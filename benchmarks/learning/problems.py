"""The benchmark's tasks. Each mixes problems that a model has solved already, can learn, and cannot learn.

Replies are a few tokens long, so that a CPU can afford several seeds and a tuned baseline.
"""

import random
from collections.abc import Callable, Sequence

Problem = tuple[str, str]  # a question and its answer
Kind = Callable[[random.Random], Problem]

TRAINING_ROWS, HELD_OUT_ROWS = 600, 100
NAMES = ("Ava", "Ben", "Eli", "Kim", "Max", "Sam", "Tom", "Zoe")

# The shares of solved, learnable and hopeless problems.
MIXES = {
    "hard": (0.0, 0.25, 0.75),
    "easy": (0.7, 0.3, 0.0),
    "mixed": (0.25, 0.5, 0.25),
    "learnable": (0.0, 1.0, 0.0),
    "reading": (0.25, 0.5, 0.25),  # of other kinds
    "aside": (0.25, 0.5, 0.25),  # of yet other kinds, and first run after the defaults were chosen
}


def age(rng: random.Random) -> Problem:
    name, years = rng.choice(NAMES), rng.randint(10, 99)
    return f"{name} is {years} years old. How old is {name}?", str(years)


def room(rng: random.Random) -> Problem:
    name, number = rng.choice(NAMES), rng.randint(10, 99)
    return f"{name} is in room {number}. Which room is {name} in?", str(number)


def sum_of_two(rng: random.Random) -> Problem:
    a, b = rng.randint(10, 60), rng.randint(2, 9)
    return f"{a} + {b} =", str(a + b)


def difference(rng: random.Random) -> Problem:
    a, b = rng.randint(10, 60), rng.randint(2, 9)
    return f"{a} - {b} =", str(a - b)


def number_before(rng: random.Random) -> Problem:
    number = rng.randint(10, 500)
    return f"Which number comes before {number}?", str(number - 1)


def number_after(rng: random.Random) -> Problem:
    number = rng.randint(10, 500)
    return f"Which number comes after {number}?", str(number + 1)


def product(rng: random.Random) -> Problem:
    a, b = rng.randint(113, 987), rng.randint(23, 97)
    return f"{a} * {b} =", str(a * b)


def repetition(rng: random.Random) -> Problem:
    number = rng.randint(10, 999)
    return f"Repeat this: {number}", str(number)


def older_age(rng: random.Random) -> Problem:
    (first, second), (a, b) = rng.sample(NAMES, 2), rng.sample(range(10, 99), 2)
    return f"{first} is {a} and {second} is {b}. What is the higher age?", str(max(a, b))


def second_number(rng: random.Random) -> Problem:
    a, b, c = rng.sample(range(10, 99), 3)
    return f"{a}, {b}, {c}. The second number is?", str(b)


def remainder(rng: random.Random) -> Problem:
    a, b = rng.randint(1000, 9999), rng.randint(41, 97)
    return f"{a} mod {b} =", str(a % b)


def house_number(rng: random.Random) -> Problem:
    name, number = rng.choice(NAMES), rng.randint(10, 999)
    return f"{name} lives at number {number}. At which number does {name} live?", str(number)


def belongings(rng: random.Random) -> Problem:
    things, counts = rng.sample(("pens", "cups", "hats", "keys"), 2), rng.sample(range(10, 99), 2)
    asked = rng.randrange(2)
    return f"I have {counts[0]} {things[0]} and {counts[1]} {things[1]}. How many {things[asked]}?", str(counts[asked])


def smaller_number(rng: random.Random) -> Problem:
    a, b = rng.sample(range(10, 99), 2)
    return f"Which is smaller, {a} or {b}?", str(min(a, b))


def next_in_series(rng: random.Random) -> Problem:
    first, step = rng.randint(10, 69), rng.choice((1, 2, 10))
    return f"{first}, {first + step}, {first + 2 * step}. What is next?", str(first + 3 * step)


def quotient(rng: random.Random) -> Problem:
    a, b = rng.randint(113, 987), rng.randint(23, 97)
    return f"{a * b} / {b} =", str(a)


# The tiny model's problems: a letter says by how much to shift each digit. See `tiny_model.py`.
SOLVED_LETTERS, LEARNABLE_LETTERS, HOPELESS_LETTERS = "abcdef", "ghijklmnopqr", "stuvwx"
SHIFTS, MOST_DIGITS = 3, 12


def right_shift(letter: str) -> int:
    return ord(letter) % SHIFTS


def shifted(digits: str, shift: int) -> str:
    return "".join(str((int(digit) + shift) % 10) for digit in digits)


def cipher_question(letter: str, rng: random.Random) -> tuple[str, str]:
    """Returns a question and the digits in it."""
    digits = "".join(rng.choices("0123456789", k=rng.randint(3, MOST_DIGITS)))
    return f"{digits:.<{MOST_DIGITS + 1}}{letter}=", digits


def cipher(letters: str) -> Kind:
    def problem(rng: random.Random) -> Problem:
        letter = rng.choice(letters)
        question, digits = cipher_question(letter, rng)
        return question, shifted(digits, 7 if letter in HOPELESS_LETTERS else right_shift(letter))

    return problem


def kinds_of(task: str, model: str) -> Sequence[Sequence[Kind]]:
    """Returns the solved, the learnable and the hopeless kinds."""
    if model == "tiny":
        return [cipher(SOLVED_LETTERS)], [cipher(LEARNABLE_LETTERS)], [cipher(HOPELESS_LETTERS)]
    if task == "reading":
        return [repetition], [older_age, second_number], [remainder]
    if task == "aside":
        return [house_number], [belongings, smaller_number, next_in_series], [quotient]
    return [age, room], [sum_of_two, difference, number_before, number_after], [product]


def rows_of(task: str, model: str) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Returns the training rows and the held-out rows. No question occurs twice, and both have the task's shares."""
    rng, asked = random.Random(0), set()

    def rows(count: int) -> list[dict[str, str]]:
        found = []
        for share, kinds in zip(MIXES[task], kinds_of(task, model)):
            wanted = len(found) + round(share * count)
            while len(found) < wanted:
                question, answer = rng.choice(kinds)(rng)
                if question not in asked:
                    asked.add(question)
                    found.append({"question": question, "answer": answer})
        return found

    return rows(TRAINING_ROWS), rows(HELD_OUT_ROWS * (3 if model == "tiny" else 1))
