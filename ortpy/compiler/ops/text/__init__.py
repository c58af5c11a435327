"""Operators on strings, and searches that generate text."""
