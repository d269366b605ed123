"""Rotary position embedding, alone or fused with the QK norm and the cache write."""
