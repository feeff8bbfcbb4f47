"""Exports for inference, each reloaded and compared with the trained policy."""
