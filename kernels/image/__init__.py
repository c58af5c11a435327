"""Kernels that resample images and select boxes."""
