"""A job on several nodes."""
