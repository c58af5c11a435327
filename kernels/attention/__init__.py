"""Attention, rotary embedding and the key-value cache."""
