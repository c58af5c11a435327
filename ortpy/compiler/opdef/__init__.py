"""The machinery with which operators are defined, apart from the operators."""
