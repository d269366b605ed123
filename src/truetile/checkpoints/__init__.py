"""Finding and reading a model's files: its config, its tensors and its tokenizer."""
