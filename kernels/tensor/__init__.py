"""Kernels that compute, move, index and reduce the elements of tensors."""
