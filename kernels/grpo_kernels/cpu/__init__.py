"""Internal. C kernels for fp32 on a CPU, in the places where a card has fused ones."""
