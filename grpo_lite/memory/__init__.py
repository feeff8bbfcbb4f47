"""The memory plan, and the count that checks it."""
