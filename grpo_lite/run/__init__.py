"""The run folder and what goes into it: checkpoints, metrics, warnings and the report."""
