"""RMSNorm, alone or after a residual add."""
