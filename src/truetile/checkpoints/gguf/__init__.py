"""GGUF files, each of which holds a whole model: its config, its tokenizer and its tensors."""
