"""Advice that several subjects share."""
