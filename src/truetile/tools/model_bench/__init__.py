"""Timing a whole model through the engine, with the tests and the columns of llama-bench."""
