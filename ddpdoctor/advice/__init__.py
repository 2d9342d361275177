"""Turns a Change into something that the user can paste."""
