"""Weight formats: how a matrix is stored, and how the matmul reads it."""
