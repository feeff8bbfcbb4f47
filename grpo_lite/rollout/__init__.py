"""Sampling groups of completions: prefill, the KV cache, the decode step and its scheduling."""
