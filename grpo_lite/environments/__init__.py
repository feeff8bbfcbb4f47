"""Episodes of several turns: tools, environments, and the formats in which models call them."""
