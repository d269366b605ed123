"""Our kernels inside other libraries. Each module is imported by name, and needs its library."""
