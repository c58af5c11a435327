"""Tensors, the step loop, and the kernels that hold programs."""
