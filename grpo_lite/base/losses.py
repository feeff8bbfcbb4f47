"""The variants of the loss, which a recipe names and `objective.py` computes."""

from typing import Literal

LossType = Literal["cispo", "grpo", "dapo", "dr_grpo", "sapo"]
Scale = Literal["group", "batch", "mean", "none"]  # what divides the advantages
Ratio = Literal["token", "sequence"]  # what has one importance ratio
