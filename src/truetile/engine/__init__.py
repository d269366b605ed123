"""Generation: a scheduler picks each step's tokens, and a runner puts them through the model."""
