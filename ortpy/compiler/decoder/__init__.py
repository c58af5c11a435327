"""Compiles a language model for Decoder: last-position logits, and caches that grow in place."""
