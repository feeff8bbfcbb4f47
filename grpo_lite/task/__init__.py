"""A recipe's data, environment and rewards as one object."""
