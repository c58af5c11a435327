"""Attention, and what belongs to it in language models."""
