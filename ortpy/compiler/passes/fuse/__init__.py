"""Passes that join several nodes into one step."""
