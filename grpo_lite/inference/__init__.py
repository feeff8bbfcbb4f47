"""Using a trained or a base model: generating and evaluating."""
