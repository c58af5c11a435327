"""The shapes of matrix products. Only other kernels use it."""
