"""From a source to validated rows, and from rows to token ids."""
