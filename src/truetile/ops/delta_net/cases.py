"""Gated DeltaNet's cases."""

from truetile.ops.case import Case

CASES: list[Case] = []
