"""The Gluon matmuls for packed weights on Hopper. Their sums are those of the portable kernel."""
