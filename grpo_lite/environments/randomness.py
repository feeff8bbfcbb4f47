"""Random numbers of an episode's own, so that its seed decides it, whatever other episodes share its process."""

import random
from typing import Any

import numpy as np


class Randomness:
    """While it is entered, Python's and numpy's global generators go on from where this episode left them."""

    def __init__(self, seed: str) -> None:
        generator = random.Random(seed)
        self.numpy_state: Any = np.random.RandomState(generator.getrandbits(32)).get_state()
        self.python_state = generator.getstate()

    def __enter__(self) -> None:
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)

    def __exit__(self, *_: object) -> None:
        self.python_state, self.numpy_state = random.getstate(), np.random.get_state()
