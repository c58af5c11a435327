"""Broadcasting, for every element type. Only other kernels use it."""
