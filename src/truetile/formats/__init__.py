"""Weight formats: how a matrix is stored, and how the matmul reads it."""

from truetile.formats.stacking import concatenate

__all__ = ["concatenate"]
