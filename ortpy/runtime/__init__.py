"""A plan to a running program, and what that needs of the system."""
