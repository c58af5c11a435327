"""A model and options to a plan."""
