"""Attention over dense, padded, ragged and paged keys, with one softmax arithmetic."""
