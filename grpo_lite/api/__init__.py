"""The functions behind `grpo_lite.train`, `load`, `plan` and `check`. The commands call the same ones."""
