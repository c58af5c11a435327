"""Reading file formats."""
