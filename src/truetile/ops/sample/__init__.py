"""Seeded sampling of one token from each row of logits."""
