"""Passes that expand composites and remove work, whatever the machine."""
