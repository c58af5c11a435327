"""Passes that find attention, and fit its operands to the fused kernel."""
