"""Passes that turn quantised arithmetic into integer kernels."""
