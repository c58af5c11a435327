"""Stored plans and packed weights, which later loads map. See docs/cache.md."""
