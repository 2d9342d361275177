"""Samples the ranks of a running job, or reads what they left, and has the checks judge them."""
