"""Scan rules, which find faults in a project's source."""

# Only `scan` loads this package, so a Problem is declared in its subject's folder and not here.
