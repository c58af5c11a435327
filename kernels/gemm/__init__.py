"""Matrix products of every number format, and the layers that are made of them."""
