"""Control flow, sequences, and operators that are defined by functions."""
