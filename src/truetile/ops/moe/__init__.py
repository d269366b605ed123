"""A mixture of experts: routing, the experts' products and their combination."""
