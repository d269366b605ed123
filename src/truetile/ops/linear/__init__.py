"""Matrix products with fused epilogues: `linear` and `gate_up`."""
