"""What stands behind the public classes: feeds, values, metadata, pickling and profiling."""
