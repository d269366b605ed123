"""Devices, launching and compiling. No other package touches Triton's internals."""
