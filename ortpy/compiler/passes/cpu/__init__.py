"""Passes that choose layouts and number formats to suit the kernels."""
