"""Tries remedies."""
