"""The suites that run whole models: beside llama.cpp, under a profiler, and without the promise."""
