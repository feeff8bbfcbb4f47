"""Tokens in, tokens or gradients out: sampling, the forward and backward passes, and the optimizer."""
