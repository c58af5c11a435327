"""Arithmetic on tensors, and ways to move, index and reduce them."""
