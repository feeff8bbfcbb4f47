"""Reading a run folder: the verdict, warnings, charts and comparisons. Nothing here loads a model."""
