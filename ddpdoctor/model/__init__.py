"""The plain data that flows from a Job to a Report."""
