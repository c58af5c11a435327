"""Operators on quantised tensors and weights."""
