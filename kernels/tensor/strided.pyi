# The engine is for other kernels alone: see strided.pxd.
