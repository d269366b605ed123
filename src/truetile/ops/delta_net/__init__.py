"""The Gated DeltaNet layer between its projections."""
