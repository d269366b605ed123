"""Prefill a prompt into a paged cache, and then attend again with its last token alone, as a decode would."""

import torch

import truetile

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokens, page_size = 40, 16
q, k, v = torch.randn(tokens, 12, 64, device=device, dtype=dtype).split((8, 2, 2), 1)
k_cache, v_cache = torch.zeros(2, 8, page_size, 2, 64, device=device, dtype=dtype)

page_table = torch.tensor([[5, 2, 7]], device=device)
positions = torch.arange(tokens, device=device)
slots = page_table[0, positions // page_size] * page_size + positions % page_size
q = truetile.rope_and_cache(q, k, v, positions, truetile.Rope(64), k_cache, v_cache, slots)

lengths, query_starts = torch.tensor([tokens], device=device), torch.tensor([0, tokens], device=device)
prefilled = truetile.paged_attention(q, k_cache, v_cache, page_table, lengths, query_starts)
decoded = truetile.paged_attention(q[-1:], k_cache, v_cache, page_table, lengths)

# The kernels give equal bits. The CPU's references only come close.
print("largest difference:", (decoded - prefilled[-1:]).abs().max().item())
