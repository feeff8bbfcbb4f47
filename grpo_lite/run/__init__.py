"""The run folder on disk: its layout, checkpoints and results, and whether a recipe may resume it."""
