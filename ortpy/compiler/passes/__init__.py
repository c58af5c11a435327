"""Graph rewrites, one a file. pipeline.py puts them in order."""
