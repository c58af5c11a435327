"""What the kernels that work along an axis share. Only other kernels use it."""
