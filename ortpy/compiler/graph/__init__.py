"""The intermediate representation: reading a model into it, and matching patterns in it."""
