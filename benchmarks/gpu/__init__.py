"""The acceptance test on a GPU. See `__main__.py`."""
